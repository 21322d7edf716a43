"""What a running process offers on its admin port and in its logs, in the shape of the files in offered/."""

from prometheus_client.parser import text_string_to_metric_families

from tests.promises.released import lost, offered

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "list", type(None): None}


def metrics(process):
    """By the name that a query uses: the type, and each label's values."""
    found = {}
    for family in text_string_to_metric_families(process.admin("/metrics")[1]):
        for sample in family.samples:
            labels = found.setdefault(sample.name, {"type": family.type, "labels": {}})["labels"]
            for label, value in sample.labels.items():
                labels.setdefault(label, []).append(value)
    return found


def types(record):
    return {field: _TYPES.get(type(value), "other") for field, value in record.items()}


def lost_from(process, command):
    """Of that command's routes, metrics and start-up events."""
    then = offered("processes")[command]
    now = {
        "routes": [path for path in then["routes"] if process.admin(path)[0] == 200],
        "metrics": metrics(process),
        "events": {name: types(process.wait_for_event(name)) for name in then["events"]},
    }
    return lost(then, now)
