"""Statistics, tables, plots and the Markdown, LaTeX and HTML writers that all reports share."""
