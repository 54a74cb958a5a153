"""Builds the compiled module. Everything else about the package is in pyproject.toml."""

import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

scanner = Extension(
    "turnlog.format._scanner",
    sources=["format/_scanner.c"],
    # On the stable ABI, one build serves Python 3.11 and every later version.
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # Where it cannot be built, the install goes on, and turnlog reads in pure Python.
    optional=True,
)


class BuildIfPossible(build_ext):
    """Keeps a strict editable install from failing over the file of a module that was not built."""

    def build_extension(self, extension):
        try:
            super().build_extension(extension)
        except Exception:
            self.extensions = [other for other in self.extensions if other is not extension]
            raise


if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python has no stable ABI.
    setup()
else:
    setup(
        ext_modules=[scanner],
        cmdclass={"build_ext": BuildIfPossible},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
