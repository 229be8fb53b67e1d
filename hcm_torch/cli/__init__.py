"""Argument handling for the commands. No other package imports Hydra or OmegaConf."""
