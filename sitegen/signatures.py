"""Signatures as a user needs them: a constant's value for its name, and no private argument."""

import griffe


class PublicSignatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        _mend(pkg)


def _mend(owner: griffe.Object) -> None:
    for member in owner.members.values():
        if member.is_alias:
            continue
        if not isinstance(member, griffe.Function):
            _mend(member)
            continue
        private = [p.name for p in member.parameters if p.name.startswith("_")]
        member.parameters = griffe.Parameters(
            *(p for p in member.parameters if p.name not in private)
        )
        if private and member.docstring:
            lines = member.docstring.lines
            member.docstring.value = "\n".join(
                line for line in lines if line.strip().partition(":")[0] not in private
            )
        for parameter in member.parameters:
            if isinstance(name := parameter.default, griffe.ExprName) and name.name.isupper():
                parameter.default = member.modules_collection[name.canonical_path].value
