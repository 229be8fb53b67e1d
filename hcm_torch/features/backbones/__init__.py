"""Pretrained networks that compute patch features, and their registry."""
