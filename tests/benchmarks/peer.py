"""The task that django-q2 runs for each message: one POST on a kept connection."""

import requests

session = requests.Session()
session.trust_env = False


def post(url, payload):
    session.post(url, json=payload, timeout=15).raise_for_status()
