"""Timing calls, and printing the results as Markdown tables."""

import time

import torch


def measure_best_seconds(call, budget=1.0, min_calls=3):
    """Return the shortest time of repeated calls within `budget` seconds, after one warm-up."""
    call()
    times = []
    deadline = time.perf_counter() + budget
    while len(times) < min_calls or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_best_over_threads(call, **options):
    """Return the better time of one thread and all threads: small tensors often prefer one."""
    thread_count = torch.get_num_threads()
    parallel_seconds = measure_best_seconds(call, **options)
    torch.set_num_threads(1)
    serial_seconds = measure_best_seconds(call, **options)
    torch.set_num_threads(thread_count)
    return min(parallel_seconds, serial_seconds)


def format_duration(seconds):
    if seconds is None:
        return "not installed"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_ratio(peer_cost, cost):
    if peer_cost is None:
        return ""
    ratio = peer_cost / cost
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


def start_table(title, *headings):
    """Print the title and headings of a table, and return the function that prints a row."""

    def print_row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n## {title}\n")
    print_row(*headings)
    print_row(*["---"] * len(headings))
    return print_row
