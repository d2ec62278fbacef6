"""Signatures as a user needs them: a constant's value for its name, and no private argument."""

import griffe


class PublicSignatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        job = pkg["job"]
        for name in pkg.members.keys() & job.modules.keys() & set(job.exports):
            pkg.set_member(name, griffe.Alias(name, job[name][name]))  # not the module of that name
        _mend_members(pkg)


def _mend_members(owner: griffe.Object) -> None:
    for member in owner.members.values():
        if isinstance(member, griffe.Function):
            _mend(member)
        elif not member.is_alias:
            _mend_members(member)


def _mend(function: griffe.Function) -> None:
    private = [p.name for p in function.parameters if p.name.startswith("_")]
    public = [p for p in function.parameters if p.name not in private]
    function.parameters = griffe.Parameters(*public)
    if private and (docstring := function.docstring):
        kept = (line for line in docstring.lines if line.strip().partition(":")[0] not in private)
        docstring.value = "\n".join(kept)
    for parameter in public:
        if isinstance(name := parameter.default, griffe.ExprName) and name.name.isupper():
            parameter.default = function.modules_collection[name.canonical_path].value
    if any(str(decorator.value) == "contextmanager" for decorator in function.decorators):
        function.returns = f"ContextManager[{function.returns.slice}]"
