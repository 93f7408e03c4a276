"""Track who set pgveil.epsilon and pgveil.target_error, which PostgreSQL does not for custom settings.

Each has a shadow setting that changes whenever it does, so RESET and ROLLBACK undo both.
For set_config, see stage.sql.
"""

import re
from collections.abc import Mapping

from postgast import pg_query_pb2 as pb

from pgveil.engine.settings import DEFAULTS, SHADOWS, SetBy
from pgveil.model.policy import Preferences
from pgveil.rewriter.syntax.statements import Statement


def startup_options(chosen: Preferences, parameters: Mapping[bytes, bytes]) -> bytes:
    """The steward's defaults come first, so that the client's own options win. RESET goes back to these."""
    ours: dict[str, object] = {
        "pgveil.epsilon": chosen.epsilon,
        "pgveil.target_error": chosen.target_error or DEFAULTS["pgveil.target_error"],
        "pgveil.rough_figures": chosen.rough_figures,
        SHADOWS["pgveil.epsilon"]: SetBy.STEWARD,
        SHADOWS["pgveil.target_error"]: SetBy.STEWARD if chosen.target_error else SetBy.DEFAULT,
    }
    for name in _names_in(parameters) & SHADOWS.keys():
        ours[SHADOWS[name]] = SetBy.SESSION
    options = "".join(f"-c {name}={value} " for name, value in ours.items())
    return options.encode() + parameters.get(b"options", b"")


def _names_in(parameters: Mapping[bytes, bytes]) -> set[str]:
    """What a startup message sets: by a parameter, or in `options` by `-c name=value` or `--name=value`."""
    names = list(parameters)
    for word in re.findall(rb"(?:\\.|[^\s\\])+", parameters.get(b"options", b""), re.DOTALL):
        unescaped = re.sub(rb"\\(.)", rb"\1", word, flags=re.DOTALL)
        if option := re.match(rb"(?:--|-\w*?c)?([^=]*)=", unescaped):
            names.append(option[1].replace(b"-", b"_"))
    return {name.decode(errors="replace").lower() for name in names}


def shadowing(statement: Statement) -> bytes | None:
    """What must run with a SET or RESET of one of these settings."""
    setting = statement.tree.variable_set_stmt
    if not (shadow := SHADOWS.get(setting.name.lower())):
        return None
    value = "DEFAULT" if setting.kind in (pb.VAR_SET_DEFAULT, pb.VAR_RESET) else f"'{SetBy.SESSION}'"
    return f"SET {'LOCAL' if setting.is_local else 'SESSION'} {shadow} TO {value}".encode()
