"""The program's start."""

import signal


def main() -> None:
    # Until the command takes it over, Ctrl-C would print the traceback of an import.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from pipeline import cli

    cli.main()


if __name__ == "__main__":
    main()
