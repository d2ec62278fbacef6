"""What is sent where at a hub, and who may send and hear it.

A process's address is PROCESS.MEMBER. A subject ends in its sender's, so the server sees to it that
no member speaks as another.
"""

STREAM = "LOOSEKNIT"
STORE = "s"
"""Followed by a key of the coordinator's."""
READ_STORE = f"$JS.API.STREAM.MSG.GET.{STREAM}"
REVOKED, MEMBERS = "revoked", "members"
"""Only hubs send these. Only hubs hear the second."""
ANYONE = "*.*"


def packets(receiver: str, sender: str) -> str:
    return f"d.{receiver}.{sender}"


def ended(address: str) -> str:
    return f"e.{address}"


def inbox(member: str) -> str:
    return f"in.{member}"


def sender_of(subject: str) -> str:
    return ".".join(subject.split(".")[-2:])


def member_of(address: str) -> str:
    return address.rpartition(".")[2]


def name_of(member: str) -> str:
    return member.rpartition("_")[0]


def permissions(member: str) -> dict[str, list[str]]:
    own = f"*.{member}"
    return {
        "publish": [packets(ANYONE, own), ended(own), f"{STORE}.>", READ_STORE],
        "subscribe": [packets(own, ANYONE), ended(ANYONE), REVOKED, f"{inbox(member)}.>"],
    }
