"""What every command has in common: flags in sections, an example, and a quiet closed pipe."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import click

from inferloom_commands._output import abandon_stdout

Callback: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Callback], Callback]

_SECTIONS = ("Options", "Many inputs", "Model", "Generation")
PATH_METAVARS = ("FILE", "FOLDER", "SOURCE")


class Flag(click.Option):
    """An option that `--help` shows under the heading `section`."""

    def __init__(self, spellings: Sequence[str], *, section: str = "Options", **settings: Any):
        super().__init__(spellings, **settings)
        self.section = section


def bundle(keyword: str, make: Callable[..., Any], *flags: click.Option) -> Decorator:
    """Add flags to a command, whose function gets `make(**their values)` as `keyword`."""

    def decorate(function: Callback) -> Callback:
        @functools.wraps(function)
        def bundled(**values: Any) -> None:
            own = {flag.name: values.pop(flag.name) for flag in flags if flag.name}
            function(**values, **{keyword: make(**own)})

        # click collects a function's options here, last first.
        vars(bundled)["__click_params__"] = [*flags_of(function), *reversed(flags)]
        return bundled

    return decorate


def single(flag: click.Option) -> Decorator:
    """Add one flag, whose value the function gets under the flag's own name."""
    name = str(flag.name)
    return bundle(name, lambda **values: values[name], flag)


def flags_of(function: Callback) -> list[click.Parameter]:
    return list(getattr(function, "__click_params__", ()))


json_flag: Decorator = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def command(name: str, *examples: str) -> Callable[[Callback], click.Command]:
    """Make a command whose help ends with `examples`, each the arguments of one call."""
    calls = "\n".join(f"  inferloom {name} {example}" for example in examples)
    return click.command(
        name,
        cls=_Command,
        epilog=f"Example{'s' * (len(examples) > 1)}:\n{calls}",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


class _Command(click.Command):
    allow_extra_args = True  # to be refused below, with the way out

    def __init__(self, *arguments: Any, **settings: Any):
        super().__init__(*arguments, **settings)
        for each in self.params:
            may_be_path = each.metavar in PATH_METAVARS or isinstance(each, click.Argument)
            if may_be_path and each.type is click.STRING:
                each.type = click.Path(readable=False)  # checks nothing, but a shell completes it

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse the unknown `-ngl` or `-fa`, which click would read as `-n gl` and `-f a`."""
        takes_value = {
            spelling: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for spelling in (*option.opts, *option.secondary_opts)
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
            hint = " The model goes after -m, and text, in quotes, after -p."
            takes_text = "--prompt" in takes_value and "-m" in takes_value
            ctx.fail(f"The argument {ctx.args[0]!r:.80} belongs to no flag.{hint * takes_text}")
        return ctx.args

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            abandon_stdout()  # the reader has all that it wants
            return None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in _SECTIONS:
            rows = [
                row
                for option in self.get_params(ctx)
                if isinstance(option, click.Option)
                and getattr(option, "section", _SECTIONS[0]) == section
                and (row := option.get_help_record(ctx))
            ]
            if rows:
                with formatter.section(section):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Leave the examples unwrapped, so that they can be pasted."""
        formatter.write(f"\n{self.epilog}\n")
