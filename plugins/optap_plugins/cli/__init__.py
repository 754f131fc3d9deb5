"""The built-in commands."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_commands(register: Register) -> None:
    register("plugins", "optap_plugins.cli.plugins:plugins")
    register("run", "optap_plugins.cli.run:run")
    register("demo", "optap_plugins.cli.demo:demo")
    register("check", "optap_plugins.cli.check:check")
    register("compare", "optap_plugins.cli.compare:compare")
    register("ops", "optap_plugins.cli.ops:ops")
    register("offload", "optap_plugins.cli.offload:offload")
    register("tune", "optap_plugins.cli.tune:tune")
    register("nan", "optap_plugins.cli.nan:nan")
    register("doctor", "optap_plugins.cli.doctor:doctor")
    register("record", "optap_plugins.cli.record:record")
    register("diff", "optap_plugins.cli.diff:diff")
    register("report", "optap_plugins.cli.report:report")
    register("new-plugin", "optap_plugins.cli.new_plugin:new_plugin")
