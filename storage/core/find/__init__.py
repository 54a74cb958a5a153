"""Finding sessions: filters, titles and summaries."""
