from ..compat.conftest import _no_fastdeploy_settings_from_the_shell, name, place, sockets  # noqa: F401
