"""What every command has in common: its help, its refusals, and a quiet closed pipe."""

import re
from collections.abc import Callable
from typing import Any

import click

from inferloom import InferloomError
from inferloom_command_kit._flags import PATH_METAVARS, SECTIONS, Callback, Flag
from inferloom_command_kit._messages import flag_names_in_logs, with_flag_names
from inferloom_command_kit._output import abandon_stdout


def command(name: str, *examples: str) -> Callable[[Callback], click.Command]:
    """Make a command whose help ends with `examples`, each the arguments of one call."""
    calls = "\n".join(f"  inferloom {name} {example}" for example in examples)
    heading = "Examples" if len(examples) > 1 else "Example"
    return click.command(
        name,
        cls=_Command,
        epilog=f"{heading}:\n{calls}",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


class _Command(click.Command):
    allow_extra_args = True  # `parse_args` refuses them, with a better message than click's

    def __init__(self, *arguments: Any, **settings: Any):
        super().__init__(*arguments, **settings)
        for each in self.params:
            may_be_path = each.metavar in PATH_METAVARS or isinstance(each, click.Argument)
            if may_be_path and each.type is click.STRING:
                each.type = click.Path(readable=False)  # only so that a shell completes it

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse the unknown `-ngl` or `-fa`, which click would read as `-n gl` and `-f a`."""
        takes_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for name in (*option.opts, *option.secondary_opts)
        }
        remaining = iter(args)
        for argument in remaining:
            if argument == "--" or ctx.resilient_parsing:
                break
            if takes_value.get(argument):
                next(remaining, None)
            elif argument not in takes_value and re.fullmatch(r"-[a-z][a-z-]+", argument):
                raise click.NoSuchOption(argument, ctx=ctx)
        if super().parse_args(ctx, args) and not ctx.resilient_parsing:
            message = f"The argument {ctx.args[0]!r:.80} belongs to no flag."
            if "--prompt" in takes_value and "-m" in takes_value:
                message += " The model goes after -m, and text, in quotes, after -p."
            ctx.fail(message)
        return ctx.args

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with flag_names_in_logs():
                return super().invoke(ctx)
        except BrokenPipeError:
            abandon_stdout()  # a reader such as `head` has left, which is no failure
            return None
        except MemoryError:
            raise InferloomError("Out of memory.") from None
        except InferloomError as error:
            raise InferloomError(with_flag_names(str(error))) from error

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in SECTIONS}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                section = option.section if isinstance(option, Flag) else SECTIONS[0]
                sections.setdefault(section, []).append(row)
        for section, rows in sections.items():
            if rows:
                with formatter.section(section):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Leave the examples unwrapped, so that they can be pasted."""
        formatter.write(f"\n{self.epilog}\n")
