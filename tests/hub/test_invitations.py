"""The string, the hub's folder and its options. None of this needs the server."""

import json
import random
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
from support.commands import looseknit as in_new_process
from support.sparse import command

import looseknit
from looseknit import UsageError
from looseknit.cli.workers import worker_command
from looseknit.cluster.hub.invitation import Invitation, find_invitation
from looseknit.hub.folder import HubFolder
from looseknit.hub.place import HubPlace, choose_place
from looseknit.hub.server import configuration

RELEASED = Path(__file__).with_name("formats") / "1"
"""Its keys guard nothing."""
TEXT = (RELEASED / "ada.invite").read_text().strip()
SECRET = TEXT.split(":")[2].partition("@")[0]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "hub", tmp_path / "hub")


def invite(capsys, folder, name):
    command("invite", folder, name)
    return capsys.readouterr().out


def test_a_stored_folder_gives_the_invitations_that_it_gave(folder, capsys):
    assert invite(capsys, folder, "ada") == f"{TEXT}\n"
    assert [member.split("_")[0] for member in HubFolder(folder).members.seeds()] == ["ada"]


def test_a_name_that_is_invited_again_after_a_revocation_has_a_new_key(folder, capsys):
    command("invite", folder, "ada", "--revoke")
    assert not HubFolder(folder).members.seeds()
    old, new = find_invitation(TEXT), find_invitation(invite(capsys, folder, "ada"))
    assert (old.seed != new.seed, old.member != new.member) == (True, True)
    assert HubFolder(folder).members.seeds() == {new.member: new.seed}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["a.b"], "a-z"), (["../a"], "a-z"), (["a>"], "a-z"), (["adda", "--revoke"], 'mean "ada"')],
)
def test_a_wrong_name_is_refused(folder, capsys, arguments, words):
    command("invite", folder, *arguments, code=2)
    assert words in capsys.readouterr().err


def test_keys_are_private_and_so_is_a_file_that_takes_the_output(folder, tmp_path, monkeypatch):
    with (saved := tmp_path / "lin.invite").open("w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        command("invite", folder, "lin")
    for file in (saved, folder / "members", *folder.glob("members/lin_*")):
        assert not stat.S_IMODE(file.stat().st_mode) & 0o077
    assert find_invitation(saved).member.startswith("lin_")


@pytest.mark.parametrize(
    "saved",
    [
        f"\ufeff{TEXT}\r\n",
        f'LOOSEKNIT_INVITE="{TEXT}"',
        "\n".join(TEXT[start : start + 72] for start in range(0, len(TEXT), 72)),
        f"Here it is:\n\n<{TEXT}>.\n",
        f"{TEXT}\n\nSee you at 10\n",
    ],
    ids=["notepad", "variable", "wrapped", "mail", "postscript"],
)
def test_it_is_read_as_people_pass_it_on(tmp_path, saved):
    (file := tmp_path / "invite.txt").write_text(saved)
    found = find_invitation(str(file)), find_invitation(None, {"LOOSEKNIT_INVITE": str(file)})
    assert {*found, find_invitation(saved)} == {Invitation.decode(TEXT, "")}


def test_any_damage_to_it_is_refused_in_words_that_do_not_hold_it():
    chance = random.Random(0)
    for _ in range(300):
        at = chance.randrange(TEXT.index("@") - 1)
        other = chance.choice([c for c in "aB3-_" if c != TEXT[at]])
        for damaged in (TEXT[:at] + other + TEXT[at + 1 :], TEXT[:at] + TEXT[at + 1 :], TEXT[:at]):
            with pytest.raises(UsageError, match="invitation") as refusal:
                find_invitation(damaged)
            assert SECRET[:12] not in str(refusal.value)


def test_it_shows_in_no_command_line_error_or_repr(capsys):
    for given in (["--invite", TEXT], [f"--invite={TEXT}"]):
        assert worker_command(["resume", *given, "run"])[3:] == ["resume", "run"]
    for mistake in (["doctor", TEXT], ["invite", TEXT, "a", "b"], ["doctor", "--hosts", TEXT]):
        command(*mistake, code=2)
    assert SECRET[:12] not in capsys.readouterr().err + repr(find_invitation(TEXT))


def test_what_needs_gloo_is_refused_by_name_before_the_hub_is_called(tmp_path, capsys):
    common = ["--out", tmp_path / "run", "--invite", TEXT, "--hosts=2"]
    command("train", "image", "digits", "--strategy=allreduce", *common, code=2)
    assert "allreduce cannot run through a hub" in capsys.readouterr().err
    (data := tmp_path / "a.svm").write_text("1 1:1\n0 2:1\n")
    command("train", "fm", data, *common, code=2)
    assert "fm cannot run through a hub" in capsys.readouterr().err
    model = torch.nn.Linear(1, 1)
    job = looseknit.distribute(model, torch.optim.SGD(model.parameters()), "allreduce", invite=TEXT)
    with pytest.raises(UsageError, match="allreduce cannot"), job:
        pass


def test_the_variable_alone_does_not_start_a_job_on_each_machine(monkeypatch, capsys):
    monkeypatch.setenv("LOOSEKNIT_INVITE", TEXT)
    command("launch", __file__, code=2)
    assert "--hosts" in capsys.readouterr().err


def test_a_missing_server_is_explained_and_torch_is_not_loaded(tmp_path):
    arguments = ["hub", tmp_path / "hub", "--listen=127.0.0.1:4443", "--server", tmp_path / "none"]
    errors = in_new_process(*arguments, code=2, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "apt install nats-server" in errors
    assert "| torch" not in errors
    assert not (tmp_path / "hub").exists()


def test_a_server_that_can_sync_every_write_does_and_none_has_no_users(folder):
    keys, place = HubFolder(folder).require_hub()
    old, new = (configuration(version, keys, place, {}) for version in [(2, 9), (2, 10)])
    assert "sync_interval" not in json.dumps(old)
    assert new["jetstream"]["sync_interval"] == "always"
    assert len(old["authorization"]["users"]) == 1


def test_options_that_are_left_out_are_as_before():
    alone, cluster = HubPlace("0.0.0.0:1", "far:9"), HubPlace("a:1", "a:1", ("a:1", "b:1", "c:1"))
    assert choose_place("0.0.0.0:1", None, None, alone) == alone
    assert choose_place("a:1", None, "c:1, b:1,a:1", None) == cluster
    assert choose_place("b:1", None, None, cluster) == HubPlace("b:1", "b:1", cluster.cluster)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("4443", None, None), "HOST:PORT"),
        (("a:1", "0.0.0.0:1", None), "by which members reach"),
        (("a:1", None, "a:1,b:1"), "three or five"),
        (("a:1", None, "a:1,a:2,b:1"), "next port"),
        (("d:1", None, "a:1,b:1,c:1"), "--address"),
    ],
)
def test_a_wrong_place_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        choose_place(*options, None)


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "damaged"), ('{"format_version": 1}', "damaged"), ('{"format_version": 2}', "later")],
)
def test_keys_that_cannot_be_read_are_not_replaced(folder, capsys, text, words):
    (folder / "keys/hub.json").write_text(text)
    command("invite", folder, "ada", code=2)
    assert words in capsys.readouterr().err
