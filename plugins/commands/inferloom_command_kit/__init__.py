"""A library for command plugins: flags, input and output, the journal, and running a job.

It registers nothing. It imports click, so import it inside a command's `build`.
"""

from inferloom_command_kit._appending import append_bytes, open_to_append, writing
from inferloom_command_kit._calibration_flags import calibration_flags
from inferloom_command_kit._cluster_flags import ClusterOptions, cluster_flags
from inferloom_command_kit._command import command
from inferloom_command_kit._flags import bundle, byte_count, json_flag, section_option
from inferloom_command_kit._generation_flags import generation_flags
from inferloom_command_kit._journal import Journal, open_journal, read_journal
from inferloom_command_kit._loading import ModelOptions, download_bar, load_model, portable_plugins
from inferloom_command_kit._messages import with_flag_names
from inferloom_command_kit._model_flags import (
    adapter_flag,
    chat_template_flag,
    model_flags,
    override_flag,
    revision_flag,
    running_flags,
)
from inferloom_command_kit._norms import normalized
from inferloom_command_kit._output import (
    json_line,
    note,
    one_line,
    print_json,
    print_line,
    progress_bar,
    table,
)
from inferloom_command_kit._runner import LocalRunner, Runner, open_runner
from inferloom_command_kit._text import escaped_text, read_prompt, standard_input

__all__ = [
    "ClusterOptions",
    "Journal",
    "LocalRunner",
    "ModelOptions",
    "Runner",
    "adapter_flag",
    "append_bytes",
    "bundle",
    "byte_count",
    "calibration_flags",
    "chat_template_flag",
    "cluster_flags",
    "command",
    "download_bar",
    "escaped_text",
    "generation_flags",
    "json_flag",
    "json_line",
    "load_model",
    "model_flags",
    "normalized",
    "note",
    "one_line",
    "open_journal",
    "open_runner",
    "open_to_append",
    "override_flag",
    "portable_plugins",
    "print_json",
    "print_line",
    "progress_bar",
    "read_journal",
    "read_prompt",
    "revision_flag",
    "running_flags",
    "section_option",
    "standard_input",
    "table",
    "with_flag_names",
    "writing",
]
