"""What everyone sends: 500 bytes of JSON that start with the message's number."""

SIZE = 500
# Added to each number, so that all have eight digits.
BASE = 10_000_000
HEAD, PAD = '{"n":', "x" * 477
TAIL = f',"pad":"{PAD}"}}'


def payload(number):
    return {"n": BASE + number, "pad": PAD}


def text(number):
    return f"{HEAD}{BASE + number}{TAIL}"


def number_of(body):
    """None unless the body is whole."""
    digits = body.removeprefix(HEAD.encode()).removesuffix(TAIL.encode())
    return int(digits) - BASE if len(body) == SIZE and digits.isdigit() else None
