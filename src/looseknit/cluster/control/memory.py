"""A coordinator for the workers of one process."""


class MemoryCoordinator:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def read(self, key: str) -> str:
        return self._texts.get(key, "")

    def put(self, key: str, text: str) -> None:
        self._texts[key] = text

    def append(self, key: str, text: str) -> None:
        self._texts[key] = self.read(key) + text

    def claim(self, key: str, text: str) -> str:
        return self._texts.setdefault(key, text)

    def close(self) -> None:
        pass
