"""A real hub's store, and whom it lets in."""

import asyncio
import contextlib
import json
import random
import shutil
import ssl
from contextlib import suppress
from dataclasses import replace

import nats
import psutil
import pytest
from hubs import Hub
from nats.aio.client import Client
from support.commands import looseknit
from support.hubs import at, needs_server, running_hub
from support.sparse import command
from support.workers import free_port, wait_until

from looseknit import UsageError
from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.control.memory import MemoryCoordinator
from looseknit.cluster.control.nats import NatsCoordinator
from looseknit.cluster.hub.dialing import CERTIFIED_NAME, KeyRefusedError, dial, hang_up
from looseknit.cluster.hub.invitation import find_invitation
from looseknit.hub.folder import HubFolder

pytestmark = needs_server


def coordinator(invitation):
    return contextlib.closing(NatsCoordinator(find_invitation(invitation), seconds=20))


def succeeds(call, *arguments):
    with contextlib.suppress(CoordinatorError):
        call(*arguments)
        return True
    return False


def test_the_store_is_a_coordinator_and_loses_nothing_to_a_kill(tmp_path):
    chance, model = random.Random(0), MemoryCoordinator()
    keys = {"put": ["a", "a/b"], "append": ["c", "a/c"], "claim": ["d", "d/1", "d/2"]}
    everything = [key for each in keys.values() for key in each]
    with running_hub(tmp_path) as hub, coordinator(hub.invite("a")) as one:
        with coordinator(hub.invite("b")) as other:
            for number in range(200):
                verb, ours = chance.choice(list(keys)), chance.choice([one, other])
                call = chance.choice(keys[verb]), f"é{number}\n"
                assert getattr(ours, verb)(*call) == getattr(model, verb)(*call)
                assert chance.choice([one, other]).read(
                    key := chance.choice(everything)
                ) == model.read(key)
        server = hub.server()
        hub.kill()
        wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
        assert not succeeds(one.read, "a")
        hub.start().wait()
        with coordinator(hub.invite("b")) as fresh:
            assert list(map(fresh.read, everything)) == list(map(model.read, everything))
        wait_until(lambda: succeeds(one.put, "a", "again"))
        second = looseknit("hub", hub.folder, f"--listen=127.0.0.1:{free_port()}", code=2)
        assert "already" in second.stderr
        hub.process.terminate()
        assert hub.process.wait(30) == 0
    readable = [path for path in hub.folder.rglob("*.*") if path.stat().st_mode & 0o077]
    assert [path.name for path in readable] == [".hub.lock"]


def test_strangers_are_refused_with_the_cause(tmp_path, capsys):
    def doctor(invitation, code=1):
        command("doctor", "--invite", invitation, "--json", code=code)
        return json.loads(capsys.readouterr().out)

    async def without_a_key(invitation):
        context = ssl.create_default_context(cadata=invitation.authority)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        options = dict(tls=context, tls_hostname=CERTIFIED_NAME, allow_reconnect=False)
        for _ in range(10):
            with suppress(ConnectionResetError):  # the hub hung up before the client had read why
                return await nats.connect(f"tls://{hub.listen}", **options)

    with running_hub(tmp_path / "ours") as hub, running_hub(tmp_path / "theirs") as another:
        with pytest.raises(nats.errors.Error, match="Authorization Violation"):
            asyncio.run(without_a_key(find_invitation(member := hub.invite("a"))))
        (found,) = doctor(member, code=0)["hubs"]
        assert found["mbit_s"] > 0 < found["round_trip_ms"]
        stranger = another.invite("a")
        assert "certificate" in doctor(at(stranger, hub.listen))["problems"][0]
        with pytest.raises(UsageError, match="certificate"), coordinator(at(stranger, hub.listen)):
            pass
        foreign_key = replace(find_invitation(member), seed=find_invitation(stranger).seed)
        assert "not from that hub" in doctor(foreign_key.encode())["problems"][0]
        assert "Nothing listens" in doctor(at(member, f"127.0.0.1:{free_port()}"))["problems"][0]


def test_a_refused_key_is_named_though_the_hub_first_hangs_up_too_soon(tmp_path, monkeypatch):
    connect, resets = Client.connect, [ConnectionResetError("Connection lost")] * 2

    async def reset_at_first(client, *arguments, **options):
        if resets:
            raise resets.pop()
        await connect(client, *arguments, **options)

    with running_hub(tmp_path) as hub:
        foreign_key = replace(find_invitation(hub.invite("a")), seed=bytes(32))
        monkeypatch.setattr(Client, "connect", reset_at_first)
        with pytest.raises(KeyRefusedError):
            asyncio.run(dial(foreign_key, hub.listen))
    assert not resets


def test_a_member_can_neither_speak_nor_listen_as_another(tmp_path):
    async def errors_of(invitation, victim):
        client, said = await dial(invitation, hub.listen), []
        for attempt in (
            lambda: client.publish(f"d.x.{invitation.member}.y.{victim}", b"weights"),
            lambda: client.publish(f"e.y.{victim}"),
            lambda: client.publish("revoked", victim.encode()),
            lambda: client.publish("$JS.API.STREAM.PURGE.LOOSEKNIT"),
            lambda: client.subscribe(f"d.*.{victim}.*.*"),
            lambda: client.subscribe("members"),
        ):
            await attempt()
            await client.flush()
            await client.flush()
            said.append(str(client.last_error))
        await hang_up(client)
        return said

    with running_hub(tmp_path) as hub:
        one, other = (find_invitation(hub.invite(name)) for name in "ab")
        with coordinator(other.encode()):
            said = asyncio.run(errors_of(one, other.member))
    assert len(set(said)) == 6
    assert all("permissions violation" in error for error in said)


def test_three_hubs_share_their_members_and_their_store_and_can_spare_one(tmp_path):
    addresses = [f"127.0.0.{host}:{free_port()}" for host in (1, 2, 3)]
    hubs = [Hub(tmp_path / each, each, f"--cluster={','.join(addresses)}") for each in addresses]
    with contextlib.ExitStack() as stack:
        stack.enter_context(hubs[0]).wait("Waiting")
        with pytest.raises(RuntimeError, match="copies of one folder"), hubs[1]:
            hubs[1].wait()
        for hub in hubs[1:]:
            shutil.copytree(hubs[0].folder, hub.folder, dirs_exist_ok=True)
            stack.enter_context(hub)
        for hub in hubs:
            hub.wait()
        invitation = hubs[0].invite("a")
        assert find_invitation(invitation).addresses == tuple(sorted(addresses))
        wait_until(lambda: all(HubFolder(hub.folder).members.seeds() for hub in hubs))
        with coordinator(at(invitation, addresses[0])) as first:
            wait_until(lambda: succeeds(first.claim, "key", "first"))
        hubs[0].kill()
        with coordinator(invitation) as member:
            wait_until(lambda: succeeds(member.claim, "key", "second"))
            assert member.claim("key", "third") == "first"
            command("invite", hubs[0].folder, "a", "--revoke", code=1)
            command("invite", hubs[1].folder, "a", "--revoke")
            wait_until(lambda: "revoked" in member.connection.refusal)
