"""The figures' color palette. `templates/page.css` repeats the neutral and accent colors."""

BACKGROUND_COLOR = "#ffffff"
TILE_COLOR = "#f4f5f7"
GRID_COLOR = "#cfd4dc"
CAPTION_COLOR = "#667085"
TEXT_COLOR = "#1c2330"
ACCENT_COLOR = "#2563eb"
HIGHLIGHT_COLOR = "#e8590c"

# Each contrasts with both images and a white background. Adjacent entries differ most.
PART_COLORS = (
    "#f03e3e",
    "#1c9cf0",
    "#f5b700",
    "#9b51e0",
    "#2fbf4f",
    "#ff7a1a",
    "#12c4c0",
    "#f450b4",
    "#9ccc14",
    "#4c5ff0",
    "#b9772e",
    "#c99bff",
    "#0d8f6f",
    "#ff9e9e",
)


def get_palette_color(index: int) -> str:
    """Return entry `index` of `PART_COLORS`, cycling at the end."""
    return PART_COLORS[index % len(PART_COLORS)]
