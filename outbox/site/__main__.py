from outbox.site.cli import main

main()
