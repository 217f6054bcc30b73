"""A script that stands in for `llama-server`, using the copy of llama.cpp in the xllamacpp wheel."""

import argparse
import importlib
import sys
import threading


def main() -> None:
    parser = argparse.ArgumentParser()
    for option in ("--model", "--host"):
        parser.add_argument(option, required=True)
    for option in ("--port", "--ctx-size", "--threads", "--parallel", "--cache-ram", "--poll"):
        parser.add_argument(option, type=int, required=True)
    for option in ("--jinja", "--offline", "--no-webui", "--no-slots"):
        parser.add_argument(option, action="store_true")
    options = parser.parse_args()

    xllamacpp = importlib.import_module("xllamacpp")  # It ships no types.
    params = xllamacpp.CommonParams()
    params.model.path = options.model
    params.hostnames, params.port = [options.host], options.port
    params.n_ctx, params.n_parallel = options.ctx_size, options.parallel
    params.cache_ram_mib = options.cache_ram
    params.use_jinja, params.offline = options.jinja, options.offline
    params.ui, params.endpoint_slots = not options.no_webui, not options.no_slots
    for cpu in (params.cpuparams, params.cpuparams_batch):
        cpu.n_threads, cpu.poll = options.threads, options.poll

    _server = xllamacpp.Server(params)  # Serves from its own threads for as long as it is referenced.
    threading.Event().wait()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
