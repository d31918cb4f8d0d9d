import time

from modelyard.registry.tables import authors
from modelyard.registry.traffic import Call, Traffic, TrafficWindow


def test_a_window_holds_one_models_calls_since_a_time(rig):
    traffic = Traffic(rig.yard.database)
    traffic.record([Call("a", 100 + index, index) for index in range(1, 11)])
    traffic.record([Call("a", 99, 50), Call("b", 105, 50), Call("a", 120, 50, failed=True)])
    assert traffic.window("a", 100, slow_seconds=8) == TrafficWindow(11, 1, 2)
    assert traffic.p90("a", 100) == 9
    assert traffic.window("a", 120).error_rate == 1
    assert traffic.window("a", 121) == TrafficWindow(0, 0, 0)


def test_the_gateway_writes_as_it_goes_and_forgets_what_is_old(rig):
    bot, long_ago = rig.deploy("bot"), time.time() - 8 * 86400
    Traffic(rig.yard.database).record([Call(bot.id, long_ago, 1, failed=True)])
    with rig.yard.database.write() as connection:
        connection.execute(authors.insert().values(mark="old", submission=bot.id, at=long_ago))
    id = rig.serve().chat(bot.id).json()["id"]
    assert rig.traffic(bot) == (1, 0)
    assert [row.mark for row in rig.rows(authors)] == [id]
