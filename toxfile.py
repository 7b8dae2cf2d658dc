"""Lets tox environments with the same packages share a folder, so that Torch is installed once."""

from tox.plugin import impl
from tox.tox_env.info import Info
from tox.tox_env.python.virtual_env.runner import VirtualEnvRunner


class NamelessInfo(Info):
    """tox rebuilds a folder whose record names another environment; this record names none."""

    def compare(self, value, section, *arguments, **options):
        if section == "ToxEnv":
            value = {**value, "name": "shared"}
        return super().compare(value, section, *arguments, **options)


class SharingRunner(VirtualEnvRunner):
    @staticmethod
    def id():
        return "sharing"

    @property
    def cache(self):
        return NamelessInfo(self.env_dir)


@impl
def tox_register_tox_env(register):
    register.add_run_env(SharingRunner)
