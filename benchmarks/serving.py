"""Load-test `baton serve` with concurrent clients, and compare the throughput with one client's.

python -m benchmarks.serving HuggingFaceTB/SmolLM2-135M-Instruct --clients 32
"""

import argparse
import asyncio
import json
import subprocess
import time
from statistics import median

from openai import AsyncOpenAI, OpenAIError

from benchmarks.commands import BATON

TOPICS = ("rivers", "bread", "chess", "the moon", "old maps", "bees", "trains", "winter")


async def run_client(client: AsyncOpenAI, model: str, number: int, requests: int) -> list[tuple[int, float] | None]:
    """Stream requests one after another. Returns (tokens, time to first token) for each, or None if it failed."""
    outcomes: list[tuple[int, float] | None] = []
    for request in range(requests):
        seed = number * requests + request
        began = time.perf_counter()
        ttft = None
        tokens = 0
        try:
            stream = await client.chat.completions.create(
                model=model,
                messages=[
                    {"role": "user", "content": f"Write story number {seed}, about {TOPICS[seed % len(TOPICS)]}."}
                ],
                max_tokens=(32, 48, 64)[seed % 3],
                seed=seed,
                stream=True,
                stream_options={"include_usage": True},
            )
            async for chunk in stream:
                if ttft is None and chunk.choices and not chunk.choices[0].delta.role:
                    ttft = time.perf_counter() - began
                if chunk.usage:
                    tokens = chunk.usage.completion_tokens
        except OpenAIError:
            tokens = 0
        outcomes.append((tokens, ttft) if tokens and ttft else None)
    return outcomes


async def load_test(url: str, model: str, clients: int, requests: int) -> dict[str, float]:
    async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        began = time.perf_counter()
        per_client = await asyncio.gather(*(run_client(client, model, number, requests) for number in range(clients)))
        seconds = time.perf_counter() - began
    done = [outcome for outcomes in per_client for outcome in outcomes if outcome]
    return {
        "clients": clients,
        "requests": clients * requests,
        "failed": clients * requests - len(done),
        "tokens_per_second": round(sum(tokens for tokens, _ in done) / seconds, 1),
        "seconds_to_first_token": round(median(ttft for _, ttft in done), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=3, help="sequential requests per client")
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    command = [*BATON, "serve", arguments.model, "--port", "0", "--precision", arguments.precision, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            asyncio.run(load_test(url, arguments.model, 1, 1))  # Warm-up.
            one = asyncio.run(load_test(url, arguments.model, 1, arguments.requests))
            many = asyncio.run(load_test(url, arguments.model, arguments.clients, arguments.requests))
        finally:
            server.terminate()
    print(one, many, f"{many['tokens_per_second'] / one['tokens_per_second']:.1f} times one client's rate", sep="\n")
    raise SystemExit(1 if one["failed"] or many["failed"] else 0)


main()
