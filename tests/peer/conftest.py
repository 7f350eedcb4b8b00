from ..compat.conftest import (  # noqa: F401
    _no_fastdeploy_settings_from_the_shell,
    name,
    place,
    sockets,
)
