"""The entry point. It imports nothing outside `main`, so that an early Ctrl-C gives one line too."""

import json
import signal
import sys


def main() -> None:
    try:
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # it ends a command as Ctrl-C does
            from .process import run_command

            run_command()
        finally:  # the command has ended, and an interrupt would only break the libraries' exit handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
    except KeyboardInterrupt:
        print(message := "Stopped. The same command resumes from here.", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"status": "stopped", "error": message, "stages": [], "exports": {}}))
        sys.exit(1)


if __name__ == "__main__":
    main()
