"""Health on an asyncio server. tests/mesh/test_renewal.py has it on a blocking one."""

import asyncio

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from headway.common.network import rpc


def test_a_watcher_sees_each_change_and_the_last_of_a_burst_stays():
    async def main():
        server = grpc.aio.server()
        health = rpc.Health(server, ["Some"])
        address = rpc.listen(server, "127.0.0.1", 0, None)
        await server.start()
        async with grpc.aio.insecure_channel(address) as channel:
            stub = HealthStub(channel)
            watch = stub.Watch(HealthCheckRequest(service="Some"), timeout=30)
            seen = [await watch.read()]
            for burst in ([True], [False, True, False]):
                for serving in burst:
                    health.set(serving=serving)
                seen.append(await watch.read())
            seen.append(await stub.Check(HealthCheckRequest(), timeout=30))
        await server.stop(0)
        return [HealthCheckResponse.ServingStatus.Name(one.status) for one in seen]

    assert asyncio.run(main()) == ["NOT_SERVING", "SERVING", "NOT_SERVING", "NOT_SERVING"]
