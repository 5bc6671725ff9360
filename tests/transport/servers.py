"""What a `raw_server` says."""

import time

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


def answers(content):
    def talk(connection):
        connection.recv(65536)
        connection.sendall(content)

    return talk


def trickles(start, drop, times=400, end=b""):
    def talk(connection):
        answers(start)(connection)
        for _ in range(times):
            time.sleep(0.05)
            connection.sendall(drop)
        connection.sendall(end)

    return talk
