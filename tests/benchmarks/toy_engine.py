"""Stands in for an engine in a worker process."""

import threading


class Engine:
    def __init__(self, name):
        print("engines print while they load")
        self.name = name

    def about(self):
        return self.name

    def allocate(self, size):
        return len(b"x" * size)

    def crash(self):
        raise MemoryError("no room for the weights")

    def spin(self):
        def forever():
            while True:
                pass

        threading.Thread(target=forever).start()
