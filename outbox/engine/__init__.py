"""Carrying work out: kinds, the executor, the dispatcher, job runs, the scheduler and the django-q2 broker."""
