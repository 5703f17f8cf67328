"""From the user's directory or file to checked splits."""
