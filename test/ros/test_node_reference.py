"""docs/node.md and the parameter file match the code."""

import re
from pathlib import Path

import pytest
import yaml

pytest.importorskip("rclpy")

from depth_completion_ros.pipeline.outputs.topics import OUTPUTS
from depth_completion_ros.ros.parameters import FIELDS, FIXED_AT_START, FIXED_WHILE_CONFIGURED, Parameters
from depth_completion_ros.utils.validation import get_choices, get_range

ROOT = Path(__file__).parents[2]


def read_table(heading):
    """Return the table rows under `heading`, by their first cell."""
    section = (ROOT / "docs" / "node.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.replace("`", "").split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows}


def test_documented_parameters_match_declaration():
    rows = read_table("Parameters")
    assert rows.keys() == FIELDS.keys()
    assert Parameters(**{name: yaml.safe_load(row[0]) for name, row in rows.items()}) == Parameters()
    mutability = dict.fromkeys(FIXED_AT_START, "at start") | dict.fromkeys(
        FIXED_WHILE_CONFIGURED, "unconfigured"
    )
    for name, (_, values, changes, description) in rows.items():
        field = FIELDS[name]
        assert (changes, description) == (mutability.get(name, "any time"), field.description)
        assert values == (
            ", ".join(get_choices(field)) or " to ".join(f"{end:g}" for end in get_range(field))
        )


def test_parameter_file_shows_every_default():
    text = (ROOT / "config" / "depth_completion.yaml").read_text()
    (node,) = yaml.safe_load(re.sub(r"# (\w+: )", r"\1", text)).values()
    assert node["ros__parameters"].keys() == FIELDS.keys()
    assert Parameters(**node["ros__parameters"]) == Parameters()


def test_documented_topics_and_diagnostics_match_running_node(launch_node):
    node, rig = launch_node()
    rig.publish_static_tf().start_streaming()
    node.wait_for_depth()
    node.assert_becomes_true(lambda: "topic_points" in node.diagnostics, "topics")
    node.assert_becomes_true(lambda: "depth_completion" in node.node.get_node_names(), "node in the graph")

    def read_documented_topics(heading):
        return {
            re.sub("^(?!/)", "/", name.replace("~", "/depth_completion")): row[0]
            for name, row in read_table(heading).items()
        }

    def assert_topics_match(heading, get_topics):
        actual = {topic: types[0].rpartition("/")[2] for topic, types in get_topics("depth_completion", "/")}
        for builtin in ("/rosout", "/parameter_events", "/depth_completion/transition_event"):
            actual.pop(builtin, None)
        assert actual == {
            topic: type_names.split(",")[0] for topic, type_names in read_documented_topics(heading).items()
        }

    node.retry_assertion(
        lambda: assert_topics_match("Inputs", node.node.get_subscriber_names_and_types_by_node)
    )
    node.retry_assertion(
        lambda: assert_topics_match("Outputs", node.node.get_publisher_names_and_types_by_node)
    )
    assert {f"~/{name}" for name in OUTPUTS} <= read_table("Outputs").keys()
    keys = {re.sub(r"^(dropped|topic|warning|error)_.*", r"\1_*", key) for key in node.diagnostics}
    assert keys | {"dropped_*", "error_*", "warning_*", "fix"} == read_table("Diagnostics").keys()
