"""Messages: written by `emitting`, sent by `drain`, judged by `rules`, put right by `steering`."""
