"""HTML reports and figures of models and results."""
