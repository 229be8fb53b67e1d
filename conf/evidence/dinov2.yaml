name: dinov2
