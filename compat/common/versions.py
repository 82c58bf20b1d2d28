"""The nvFuser versions that this package answers to."""

from __future__ import annotations

from packaging.version import InvalidVersion, Version

from fuser.frontend.version import VERSION

__all__ = ["NvfuserVersion", "Version"]


class NvfuserVersion(str):
    """A string that compares as a version, without what follows its `+`."""

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, str | Version) and _release(self) == _release(other)
        except InvalidVersion:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: str | Version) -> bool:
        return _release(self) < _release(other)

    def __le__(self, other: str | Version) -> bool:
        return _release(self) <= _release(other)

    def __gt__(self, other: str | Version) -> bool:
        return _release(self) > _release(other)

    def __ge__(self, other: str | Version) -> bool:
        return _release(self) >= _release(other)

    def __hash__(self) -> int:
        return hash(_release(self))


def answering_to(release: str) -> NvfuserVersion:
    return NvfuserVersion(f"{release}+fuser.{VERSION}")


def _release(version: str | Version) -> Version:
    return Version(str(version).partition("+")[0])
