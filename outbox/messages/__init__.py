"""Messages: `emitting` writes them, `kinds` sends them, and `actions` has what staff do to them."""
