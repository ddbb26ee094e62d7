"""The settings tables of docs/settings.md, made from the models. `make docs` rewrites them."""

import re
from pathlib import Path

from keelmq.broker.settings import BrokerSettings
from keelmq.cli.commands.dev import DevSettings
from keelmq.cli.daemon.settings import default_of, flag_of
from keelmq.console.settings import ConsoleSettings
from keelmq.gateway.settings import GatewaySettings
from keelmq.namesrv.settings import NameServerSettings

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


def _table(model):
    rows = ["| flag | default | meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        default = "required" if field.is_required() else "none"
        if default_of(field):
            default = f"`{default_of(field)}`"
        rows.append(f"| `{flag_of(name)}` | {default} | {field.description} |")
    return "\n".join(rows)


def refreshed_page():
    text = PAGE.read_text()
    models = {
        "namesrv": NameServerSettings,
        "broker": BrokerSettings,
        "dev": DevSettings,
        "console": ConsoleSettings,
        "gateway": GatewaySettings,
    }
    for command, model in models.items():
        heading = f"## Settings of `keelmq {command}`\n\n"
        before, after = text.split(heading)
        after = re.sub(r"\A(\|.*\n)*", "", after)
        text = f"{before}{heading}{_table(model)}\n{after}"
    return text


if __name__ == "__main__":
    PAGE.write_text(refreshed_page())
