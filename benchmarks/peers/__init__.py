"""What kvexport is measured against, each with its best ordinary settings."""
