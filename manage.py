#!/usr/bin/env python3
from outbox.site.cli import main

if __name__ == "__main__":
    main()
