"""A site's record in plain words, for an ethics board."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]

_OPENING = (
    "This site helped to train a shared model. Its rows stayed here. In each round it trained the "
    "model on them, and sent an update: the change that this made to the model. Times are in UTC. "
    "Words in quotation marks came from the site's operator or from the server. Scores were worked "
    "out here without noise, so no promise of privacy covers showing them to others."
)
_EPSILON = (
    "Epsilon (ε) bounds how much likelier any result becomes through one {unit} taking part: at "
    "most e to the power ε times, except with the chance delta (δ). Smaller is more private."
)
_SUBJECTS = {
    "model": "an update to the model",
    "scales": "the rough size of each column's numbers, to check their units",
    "summary": "counts of rows, classes and common categories, and each column's sums",
    "scores": "totals of the final model's scores on held-out rows",
}


def in_plain_words(events: list[Entry], sent: list[Entry]) -> str:
    lines = ["RECORD OF THIS SITE'S PART IN FEDERATED LEARNING", "", _OPENING]
    for run in dict.fromkeys(entry["run"] for entry in events):
        own = [entry for entry in events if entry["run"] == run]
        lines += ["", f"RUN {_text(run)}", *_run(own, [x for x in sent if x.get("run") == run])]
    # Each line that goes on is indented, so that nobody's text can pass for a line of ours.
    wrapped = (
        textwrap.fill(line, 100, subsequent_indent="      ", break_long_words=False)
        for line in lines
    )
    return "\n".join(wrapped) + "\n"


def _run(events: list[Entry], sent: list[Entry]) -> Iterator[str]:
    of_kind: dict[str, list[Entry]] = defaultdict(list)
    for entry in events:
        of_kind[entry["event"]].append(entry)
    told: list[str] = []
    for entry in of_kind["joined"]:
        terms = [f"  Data: {_text(name)}, with {x}." for name, x in entry["data"].items()]
        terms += [f"  {line}" for line in _plan(entry["plan"])]
        if entry.get("goes_on") and set(terms) <= set(told):
            continue
        yield from ("", f"{_when(entry)}: {_text(entry['site'])} joined {_text(entry['server'])}.")
        yield from ["  The data and the plan were as before."] if terms == told else terms
        told = terms
    for entry in of_kind["spent"][-1:]:
        yield from ("", "Privacy spent, as counted at this site")
        yield f"  This run: ε = {_up(entry['epsilon'])} at δ = {_odds(entry['delta'])}."
        yield (
            f"  With this folder's earlier runs that protected each example: ε = "
            f"{_up(entry['in_all'])} at δ = 1 in 100,000."
        )
    yield from ("", "What left this site, and what counted")
    yield from _sendings(sent, {entry["round"] for entry in of_kind["counted"]})
    yield (
        "  sent.jsonl lists each message with its checksum. The server also learned this site's "
        "name and network address, when it was connected, and in one word why it left."
    )
    yield from ("", "Outcome")
    for entry in of_kind["finished"]:
        yield f"  {_when(entry)}: this site received the model of round {entry['round']}."
        if scores := ", ".join(f"{_text(name)} {x:.6g}" for name, x in entry["scores"].items()):
            rows = "held-out" if entry["held_out"] else "training"
            yield f"  Its scores on this site's {rows} data: {scores}."
    for entry in of_kind["failed"]:
        yield f"  {_when(entry)}: the run failed: {_text(entry['why'])}."
    if not of_kind["finished"]:
        yield "  This site has not received a final model."


def _plan(plan: Entry) -> Iterator[str]:
    rounds, epochs = plan["rounds"]["rounds"], plan["rounds"]["local_epochs"]
    yield f"Plan: the task {_text(plan['task'].get('name'))}, for {rounds} rounds."
    yield f"Passes over the data in each round: {epochs}."
    if plan["columns"]:
        yield "The sites first agree on the table's scaling and categories."
    if isinstance(columns := plan["columns"] or plan["task"].get("columns"), dict) and (
        "kinds" in columns
    ):
        used = ", ".join(map(_text, columns["kinds"]))
        yield f"It predicts the column {_text(columns.get('label'))} from {used}."
    if plan["secure"]:
        yield (
            "Secure sum: yes. What this site sent was masked, so that the server could read only "
            f"the sum over {plan['fewest']} sites or more."
        )
    else:
        yield "Secure sum: no. The server could read all that this site sent."
    if terms := plan["example_privacy"]:
        yield (
            f"Differential privacy: for each example, such as a row, with ε = {terms['budget']:g} "
            f"at most and δ = {_odds(terms['delta'])}. This site added the noise "
            "and kept the count. A person with several rows is protected less. The server was "
            "told the number of examples with noise, which is counted too."
        )
        yield _EPSILON.format(unit="example")
    elif terms := plan["privacy"]:
        from looseknit.federated.plan import Privacy
        from looseknit.federated.privacy.accounting import most_epsilon

        most = _up(most_epsilon(Privacy(**terms), rounds))
        yield (
            f"Differential privacy: for this site as a whole, with ε = {most} at most and δ = "
            f"{_odds(terms['delta'])}. The server was to add the noise, which this site "
            "cannot check."
        )
        yield _EPSILON.format(unit="site")
    else:
        yield (
            "Differential privacy: none. The model may reveal something of the data. The server "
            "was told the number of examples" + ("." if plan["secure"] else " and their mean loss.")
        )


def _sendings(sent: list[Entry], counted: set[int]) -> Iterator[str]:
    groups: dict[tuple[int, str], list[Entry]] = defaultdict(list)
    for entry in sent:
        subject = "review" if entry["phase"] == "review" else str(entry.get("subject", "model"))
        groups[entry["round"], subject].append(entry)
    for (round, subject), entries in groups.items():
        updates = sum(x["phase"] == "update" and x["fields"] != ["withdrawn"] for x in entries)
        what = _SUBJECTS.get(subject, _text(subject)) + f", {updates} times" * (updates > 1)
        if subject == "review":
            what = "yes or no to whether the model is far worse here than an untrained one"
        elif not updates:
            what = "only keys for the secure sum, or word that it withdrew"
        size = sum(entry["bytes"] for entry in entries)
        line = f"  {_when(entries[0])}{f', round {round}' * (subject == 'model')}: {what}"
        fate = "says that it counted" if round in counted else "has not said that it counted"
        yield f"{line} ({size:,} bytes)." + f" The server {fate}." * (
            subject == "model" and updates > 0
        )
    if not groups:
        yield "  Nothing that was worked out from the data."


def _when(entry: Entry) -> str:
    return str(entry["time"])[:19].replace("T", " ")


def _odds(delta: float) -> str:
    return f"1 in {1 / delta:,.0f}" if 1e-15 < delta < 0.01 else f"{delta:g}"


def _up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 1000) / 1000:g}" if math.isfinite(epsilon) else "infinity"


def _text(value: object) -> str:
    """It can neither end its quotation nor begin a line, and has nothing that a terminal obeys."""
    shown = (c if c.isprintable() else repr(c)[1:-1] for c in str(value)[:300].replace('"', "'"))
    return f'"{"".join(shown)}"'
