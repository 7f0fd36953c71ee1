"""`bbda doctor`"""

from dataclasses import asdict

from bbda import BbdaError
from bbda_cli import display
from bbda_cli.options import Device, Json


def doctor(device: Device = "auto", as_json: Json = False) -> None:
    """Show what was built, and check the kernels on the CPU and on your GPU."""
    from bbda.models.devices import resolve_device
    from bbda.ops.diagnosis import check_kernels, describe_build

    devices = dict.fromkeys([resolve_device("cpu"), resolve_device(device)])
    build = describe_build()
    checks = [check for each in devices for check in check_kernels(each)]
    passed = all(check.passed for check in checks)
    if as_json:
        display.print_json({**build, "checks": list(map(asdict, checks)), "passed": passed})
    else:
        for name, value in build.items():
            shown = ("yes" if value else "no") if isinstance(value, bool) else value or "none"
            display.stdout.print(f"{name.replace('_', ' '):<17}{shown}")
        display.stdout.print()
        for check in checks:
            verdict = "ok" if check.passed else "FAILED"
            display.stdout.print(f"{check.operator:<17}{verdict} on {check.device}: {check.detail}")
    if not passed:
        raise BbdaError(
            "A kernel failed its check. Reinstall bbda from source; if only the GPU failed, "
            "--device cpu still works."
        )
