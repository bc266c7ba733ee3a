"""What a fix changes, in lines for people to read."""

from dataclasses import replace

from workbench.checkpoint.digest import Digester
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import counted
from workbench.errors import WorkbenchError
from workbench.fixes.plan import Fix
from workbench.intent import read_intent
from workbench.progress import Progress, silent


def describe_changes(before: Checkpoint, after: Checkpoint) -> list[str]:
    """Each line starts with `+` (added), `-` (removed) or `~` (changed)."""
    lines = []
    old, new = read_intent(before).settings, read_intent(after).settings
    for key in sorted(old.keys() | new.keys()):
        was, now = old.get(key), new.get(key)
        if isinstance(now, list) and all(isinstance(entry, str) for entry in now):
            kept = set(map(str, was or ()))
            for sign, entries in (("+", set(now) - kept), ("-", kept - set(now))):
                if entries:
                    lines.append(f"{sign} config `{key}`: {abbreviate(entries, 6)}")
        elif was != now:
            lines.append(f"- config `{key}`" if now is None else f"~ config `{key}`: {str(now)[:300]}")

    was, now = before.text_config, after.text_config
    for key in sorted((was.keys() | now.keys()) - {"quantization_config", "compression_config"}):
        if key not in now:
            lines.append(f"- config `{key}`")
        elif key not in was or repr(was[key]) != repr(now[key]):
            lines.append(f"~ config `{key}`: {str(now[key])[:300]}")
    for name, content in after.files.items():
        if name not in before.files or before.files[name] != content:
            lines.append(f"{'-' if content is None else '~'} file `{name}`")
    mended = (defect for defect in before.defects if defect not in after.defects and defect.file not in after.files)
    lines += [f"{'-' if d.kind in ('stray-weights', 'other-format') else '~'} file `{d.file}`" for d in mended]

    tensors = {
        "+": after.tensors.keys() - before.tensors.keys(),
        "-": before.tensors.keys() - after.tensors.keys(),
        "~": replaced_tensors(before, after),
    }
    for sign, names in tensors.items():
        if names:
            dtypes = "/".join(sorted({(before if sign == "-" else after).tensors[name].dtype for name in names}))
            lines.append(f"{sign} {counted(len(names), 'tensor')} ({dtypes}): {abbreviate(names, 6)}")
    return lines


def replaced_tensors(before: Checkpoint, after: Checkpoint) -> set[str]:
    return {name for name, tensor in after.tensors.items() if before.tensors.get(name, tensor) is not tensor}


def bound_to_tensors(fix: Fix, before: Checkpoint, after: Checkpoint, progress: Progress = silent) -> Fix:
    """Undoing a fault in tensors that do not have it would break them. Plans of release 1 carry no digest."""
    names = replaced_tensors(before, after)
    digest = Digester().of(before, names, lambda: progress("Reading what a fix replaces", 0, 0))[:32] if names else ""
    if names and fix.made_for not in ("", digest):
        raise WorkbenchError(
            f'"{fix.title}" was made for other values than {before.name} has in {abbreviate(names)}. '
            "Run `fix` without --plan."
        )
    return replace(fix, made_for=digest)
