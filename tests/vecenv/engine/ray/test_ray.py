"""What only the Ray backend has. The conformance suite and the fault matrix run on it too."""

import pytest

import vecenv
from tests.envs import Counter
from tests.oracle import run_script

pytest.importorskip("ray")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_gpus": 64}, "short of GPU"), ({"resources": {"licence": 1}}, "short of licence: it has 0")],
)
def test_a_request_that_cannot_be_met_says_what_is_missing(local_ray, options, message):
    with pytest.raises(ValueError, match=message):
        vecenv.RayVecEnv([Counter], **options)
    assert local_ray.is_initialized()


def test_more_actors_than_cpus_is_refused(local_ray):
    with pytest.raises(ValueError, match="short of CPU"):
        vecenv.RayVecEnv([Counter] * 3, n_workers=3, num_cpus=local_ray.cluster_resources()["CPU"] / 2)


@pytest.mark.extended
def test_a_private_ray_stays_on_loopback_and_ends_with_its_last_user(tmp_path):
    code = """
        import ipaddress, psutil, ray, vecenv
        from tests.envs import Counter
        first, second = vecenv.RayVecEnv([Counter]), vecenv.RayVecEnv([Counter])
        family = psutil.Process().children(recursive=True)
        addresses = set()
        for process in [psutil.Process(), *family]:
            assert "dashboard.py" not in " ".join(process.cmdline())
            for link in process.net_connections():
                addresses |= {end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end}
        assert addresses and all(ipaddress.ip_address(ip).is_loopback for ip in addresses), addresses
        first.close()
        second.reset()
        second.close()
        print(ray.is_initialized(), [p.name() for p in psutil.wait_procs(family, 20)[1] if p.status() != "zombie"])
    """
    assert run_script(tmp_path, code).stdout.splitlines()[-1] == "False []"


@pytest.mark.timeout(420)
@pytest.mark.extended
def test_training_survives_losing_an_actor_and_then_a_node(tmp_path):
    code = """
        import ray, vecenv
        from ray.cluster_utils import Cluster
        from stable_baselines3 import PPO
        from tests.envs import Counter
        from vecenv._engine.ray.session import loopback_only
        from vecenv.rollout import DistributedCollector

        class Located(Counter):
            def node(self):
                return ray.get_runtime_context().get_node_id()

        with loopback_only():
            checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
            head = {"num_cpus": 2, "include_dashboard": False, "_system_config": checks}
            cluster = Cluster(True, head_node_args=head)
            try:
                other = cluster.add_node(num_cpus=2)
                ray.init(address=cluster.address)
                venv = vecenv.RayVecEnv([Located] * 4, n_workers=2, on_failure="restart", num_cpus=0.5)
                model = PPO("MlpPolicy", venv, n_steps=16, n_epochs=1)
                nodes = venv.env_method("node")
                assert len(set(nodes)) == 2, "the actors are spread"
                venv_fn = lambda _: vecenv.DummyVecEnv([Counter])
                collector = DistributedCollector(venv_fn, model, 2, fragment_length=4, num_cpus=0.5)
                list(collector.collect(40))

                ray.kill(venv.actors[nodes.index(cluster.head_node.node_id) // 2])
                model.learn(128)
                assert sum(venv.restart_counts) == 2
                cluster.remove_node(other, allow_graceful=False)
                while set(venv.env_method("node")) != {cluster.head_node.node_id}:  # an actor outlives its node briefly
                    model.learn(128)
                model.learn(256)
                assert min(venv.restart_counts) >= 1
                while {fragment.env_id for fragment in collector.collect(80)} != {0, 1}:
                    pass
                collector.close()
                venv.close()
                print("trained", model.num_timesteps, ray.is_initialized())
            finally:
                ray.shutdown()
                cluster.shutdown()
    """
    assert "trained 256 True" in run_script(tmp_path, code, timeout=400).stdout


def test_without_ray_the_rest_works_and_the_error_names_the_extra(tmp_path):
    code = """
        sys.modules["ray"] = None
        import vecenv, vecenv.rollout
        from vecenv import *
        make_vec_env("CartPole-v1").reset()
        make_vec_env("CartPole-v1", vec_env_cls=RayVecEnv)
    """
    assert 'pip install "vecenv[ray]"' in run_script(tmp_path, code, check=False).stderr
