"""Tasks like those that have no simulator in real life, each with the controller that logs it.

A plant runs many episodes at once. An observation maps each column's name to an array with an entry for each episode,
and a policy is a function from that to an array of actions. The controllers here take single numbers too, so
`offline_rl.estimate` can judge them.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

import offline_rl

Columns = Mapping[str, Any]
Policy = Callable[[Columns], Any]


class Step(NamedTuple):
    reward: np.ndarray
    terminated: np.ndarray | bool = False
    measures: Columns | None = None
    """Further columns for the log."""


class Plant:
    """Constructing one begins `count` episodes."""

    STEPS: ClassVar[int]
    LOGGED_EPISODES: ClassVar[int]
    CHOICES: ClassVar[dict[str, Any]]
    """How its log is imported. `action` names the action's column."""

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self.count = count
        self.rng = rng
        self.time = 0

    def observe(self) -> Columns:
        raise NotImplementedError

    def step(self, action: np.ndarray) -> Step:
        raise NotImplementedError

    def logging_policy(self) -> Policy:
        raise NotImplementedError

    def normal(self, mean: float, std: float) -> np.ndarray:
        return self.rng.normal(mean, std, self.count)


def play(plant: Plant, policy: Policy) -> dict[str, np.ndarray]:
    """The columns of a log, with a row for each step."""
    running = np.ones(plant.count, dtype=bool)
    steps = []
    while plant.time < plant.STEPS and running.any():
        observation = plant.observe()
        action = np.reshape(policy(observation), plant.count)
        reward, terminated, measures = plant.step(action)
        row = {"episode": np.arange(plant.count), "step": plant.time, **observation, plant.CHOICES["action"]: action}
        row |= {"reward": reward, "terminated": terminated, **(measures or {})}
        steps.append({name: np.broadcast_to(values, plant.count)[running] for name, values in row.items()})
        running = running & np.logical_not(terminated)
        plant.time += 1
    columns = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    order = columns["episode"].argsort(kind="stable")
    return {name: values[order] for name, values in columns.items()}


def returns_of(log: Columns) -> np.ndarray:
    return np.bincount(log["episode"], log["reward"])


def import_plant(kind: type[Plant], name: str, seed: int = 0, **choices: Any) -> None:
    plant = kind(kind.LOGGED_EPISODES, np.random.default_rng(seed))
    offline_rl.import_log(name, play(plant, plant.logging_policy()), **kind.CHOICES | choices)


def sample_choices(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sums = probabilities.cumsum(axis=1)
    return (sums < rng.random((len(sums), 1)) * sums[:, -1:]).sum(axis=1)


class Building(Plant):
    """Four days of a room, by the half-hour. One valve heats or cools it, by a mode that seldom changes."""

    STEPS = 192
    LOGGED_EPISODES = 200
    CHOICES: ClassVar = {
        "observation": "room,wall,outside,sine,cosine,cooling",
        "action": "valve",
        "action_bounds": "0,1",
    }
    SWITCH = 1 / 1500

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        super().__init__(count, rng)
        self.cooling = rng.random(count) < 0.3
        self.weather = self.normal(0, 2)
        self.room = self.normal(21, 0.7)
        self.wall = self.room

    def observe(self) -> Columns:
        angle = np.full(self.count, 2 * np.pi * self.time / 48)
        outside = np.where(self.cooling, 28, 8) + self.weather - 4 * np.cos(angle)
        clock = {"sine": np.sin(angle), "cosine": np.cos(angle)}
        return {"room": self.room, "wall": self.wall, "outside": outside, **clock, "cooling": 1.0 * self.cooling}

    def step(self, action: np.ndarray) -> Step:
        valve = action.clip(0, 1)
        losses = 0.06 * (self.observe()["outside"] - self.room) + 0.15 * (self.wall - self.room)
        self.wall = self.wall + 0.05 * (self.room - self.wall)
        self.room = self.room + losses + np.where(self.cooling, -1.4, 1.8) * valve + self.normal(0, 0.05)
        self.weather = 0.98 * self.weather + self.normal(0, 0.4)
        self.cooling = self.cooling ^ (self.rng.random(self.count) < self.SWITCH)
        return Step(-((self.room - 21) ** 2) / 4 - 0.2 * valve)

    def logging_policy(self) -> Policy:
        """Proportional, blind to the weather, and nearly deterministic."""
        return lambda observation: (Thermostat(0.2)(observation) + self.normal(0, 0.02)).clip(0, 1)


class Thermostat:
    def __init__(self, gain: float) -> None:
        self.gain = gain

    def __call__(self, observation: Columns) -> Any:
        error = (observation["room"] - 21) * (2 * observation["cooling"] - 1)
        return np.clip(0.2 + self.gain * error, 0, 1)


class BuildingSeries(Building):
    """The same room for 25 weeks without a reset. The import cuts that into days."""

    STEPS = 25 * 7 * 48
    LOGGED_EPISODES = 1
    CHOICES: ClassVar = Building.CHOICES | {"cut": 48}


class Clinic(Plant):
    """Up to six doses of nothing, a mild drug or a strong one. Only the outcome pays: 1 if cured, -1 if harmed."""

    STEPS = 6
    LOGGED_EPISODES = 4000
    CHOICES: ClassVar = {"observation": "illness,poison,frailty,doses", "action": "dose"}

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        super().__init__(count, rng)
        self.illness = rng.uniform(0.4, 1.4, count)
        self.frailty = rng.random(count)
        self.poison = np.zeros(count)

    def observe(self) -> Columns:
        doses = np.full(self.count, float(self.time))
        return {"illness": self.illness, "poison": self.poison, "frailty": self.frailty, "doses": doses}

    def step(self, action: np.ndarray) -> Step:
        self.illness = self.illness + np.take([0.12, -0.15, -0.4], action) + self.normal(0, 0.1)
        self.poison = 0.6 * self.poison + np.take([0, 0.12, 0.55], action) * (0.5 + self.frailty)
        risk = 1 / (1 + np.exp(-8 * (self.poison - 1))) + 1 / (1 + np.exp(-8 * (self.illness - 1.6)))
        harmed = self.rng.random(self.count) < risk
        cured = self.illness < 0
        return Step(np.where(harmed, -1.0, cured), harmed | cured | (self.time + 1 == self.STEPS))

    def logging_policy(self) -> Policy:
        """Mostly mild, and strong for the very ill."""

        def doctor(observation: Columns) -> np.ndarray:
            is_very_ill = observation["illness"][:, None] > 1
            return sample_choices(np.where(is_very_ill, [0.15, 0.35, 0.5], [0.3, 0.55, 0.15]), self.rng)

        return doctor


class Inventory(Plant):
    """A shop for 91 days. An order takes three days to come, and the log's observations leave out what is on its way.

    Demand follows the day of the week and a level that drifts. What cannot be met from stock is lost.
    """

    STEPS = 91
    LOGGED_EPISODES = 300
    CHOICES: ClassVar = {"observation": "on_hand,avg_demand,dow", "action": "order", "action_type": "continuous"}
    WEEK: ClassVar = {"Mon": 0.7, "Tue": 0.7, "Wed": 0.8, "Thu": 0.9, "Fri": 1.3, "Sat": 1.6, "Sun": 1.0}
    FIRST_ORDERS = (20, 20, 20)

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        super().__init__(count, rng)
        self.on_hand = rng.integers(20, 60, count).astype(float)
        self.orders: list[Any] = list(self.FIRST_ORDERS)
        self.level = self.normal(0, 0.15)
        self.average = 20 * np.exp(self.level)

    @property
    def day(self) -> str:
        return list(self.WEEK)[self.time % 7]

    def observe(self) -> Columns:
        return {"on_hand": self.on_hand, "avg_demand": self.average, "dow": np.full(self.count, self.day)}

    def step(self, action: np.ndarray) -> Step:
        stock = self.on_hand + self.orders.pop(0)
        self.orders.append(action.round().clip(0, 60))
        demand = self.rng.poisson(20 * np.exp(self.level) * self.WEEK[self.day])
        sales = np.minimum(stock, demand)
        lost = demand - sales
        self.on_hand = stock - sales
        self.average = 0.8 * self.average + 0.2 * demand / self.WEEK[self.day]
        self.level = 0.97 * self.level + self.normal(0, 0.0365)
        return Step(3 * sales - 0.25 * self.on_hand - 2 * lost, measures={"sales": sales, "lost": lost})

    def logging_policy(self) -> Policy:
        """Each shop's planner has a target of their own, and most are too generous."""
        targets = self.rng.uniform(105, 150, self.count)
        return OrderUpTo(lambda _: targets + self.normal(0, 2))


class OrderUpTo:
    """Orders what brings the stock, with the orders on their way, up to a target."""

    def __init__(self, target: Policy) -> None:
        self.target = target
        self.reset()

    def reset(self) -> None:
        self.orders: list[Any] = list(Inventory.FIRST_ORDERS)

    def __call__(self, observation: Columns) -> Any:
        order = np.clip(np.round(self.target(observation) - observation["on_hand"] - sum(self.orders)), 0, 60)
        self.orders = [*self.orders[1:], order]
        return order


def forecast_demand(observation: Columns) -> Any:
    """Of today and the three days that follow."""
    today = list(Inventory.WEEK).index(np.ravel(observation["dow"])[0])
    return observation["avg_demand"] * np.roll(list(Inventory.WEEK.values()), -today)[:4].sum()


class Reactor(Plant):
    """A stirred tank with an exothermic reaction, on pc-gym's `cstr` equations, for 120 steps of 15 seconds.

    The action is the coolant's temperature, and the reward the yield in percent. Heat raises the yield, but at 335 K
    the reactor trips, which costs 500 and ends the run.
    """

    STEPS = 120
    LOGGED_EPISODES = 300
    CHOICES: ClassVar = {"observation": "Ca,T,Tfeed", "action": "Tc", "action_bounds": "280,315", "time": "step"}
    COOLANT = (280, 315)
    TRIP = 335
    REACTION_HEAT = 5e4 / 239
    COOLING_RATE = 5e4 / 23900

    def __init__(self, count: int, rng: np.random.Generator, feed: float = 350) -> None:
        """`feed` is the feed's mean temperature."""
        super().__init__(count, rng)
        self.feed = feed
        self.concentration = rng.uniform(0.86, 0.9, count)
        self.temperature = rng.uniform(321, 326, count)
        self.disturbance = self.normal(0, 2)

    @staticmethod
    def rate(temperature: Any, concentration: Any) -> Any:
        return 7.2e10 * np.exp(-8750 / temperature) * concentration

    def observe(self) -> Columns:
        sensors = {"Ca": self.concentration + self.normal(0, 0.001), "T": self.temperature + self.normal(0, 0.1)}
        return sensors | {"Tfeed": self.feed + self.disturbance}

    def step(self, action: np.ndarray) -> Step:
        coolant = action.clip(*self.COOLANT)
        for _ in range(25):
            rate = self.rate(self.temperature, self.concentration)
            heating = self.feed + self.disturbance - self.temperature + self.REACTION_HEAT * rate
            cooling = self.COOLING_RATE * (self.temperature - coolant)
            self.concentration = self.concentration + 0.01 * (1 - self.concentration - rate)
            self.temperature = np.minimum(self.temperature + 0.01 * (heating - cooling), 345)
        trips = self.temperature >= self.TRIP
        self.disturbance = 0.95 * self.disturbance + self.normal(0, 0.62)
        return Step(100 * (1 - self.concentration) - 500 * trips, trips)

    def logging_policy(self) -> Policy:
        """A PI loop, whose set point an operator moves every 40 steps."""
        loop = PI(325)

        def operate(observation: Columns) -> np.ndarray:
            if self.time % 40 == 0:
                loop.set_point = self.rng.uniform(320, 330, self.count)
            return (loop(observation) + self.normal(0, 0.3)).clip(*self.COOLANT)

        return operate


class PI:
    def __init__(self, set_point: Any) -> None:
        self.set_point = set_point
        self.reset()

    def reset(self) -> None:
        self.integral = 299.0

    def __call__(self, observation: Columns) -> Any:
        error = self.set_point - observation["T"]
        self.integral = np.clip(self.integral + 0.3 * error, *Reactor.COOLANT)
        return np.clip(self.integral + 2 * error, *Reactor.COOLANT)


class FeedForward:
    """The coolant that would hold the reactor at its set point, with a proportional correction."""

    def __init__(self, set_point: float) -> None:
        self.set_point = set_point

    def __call__(self, observation: Columns) -> Any:
        target = self.set_point
        heating = observation["Tfeed"] - target + Reactor.REACTION_HEAT * Reactor.rate(target, observation["Ca"])
        return np.clip(target - heating / Reactor.COOLING_RATE + 1.2 * (target - observation["T"]), *Reactor.COOLANT)


class Sepsis(Plant):
    """ICU-Sepsis (Choudhary et al. 2024): 713 states of a patient, 25 treatments, and a reward of 1 for surviving.

    Its tables come from `pip install --no-deps icu-sepsis==2.0.1`.
    """

    STEPS = 10_000
    LOGGED_EPISODES = 5000
    CHOICES: ClassVar = {"observation": "x*", "action": "treatment", "propensity": "propensity"}
    STATES = 713
    SURVIVED = 714

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        super().__init__(count, rng)
        tables = np.load(
            importlib.metadata.distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")
        )
        self.moves = tables["tx_mat"]
        self.first_states = tables["d_0"]
        self.clinicians = tables["expert_policy"]
        self.features = tables["state_cluster_centers"].round(4)
        self.state = rng.choice(len(self.first_states), count, p=self.first_states)

    def columns_of(self, states: np.ndarray) -> Columns:
        return {f"x{index}": column for index, column in enumerate(self.features[states].T)}

    def observe(self) -> Columns:
        return self.columns_of(self.state)

    def step(self, action: np.ndarray) -> Step:
        propensity = self.clinicians[self.state, action]
        self.state = sample_choices(self.moves[self.state, action], self.rng)
        return Step(1.0 * (self.state == self.SURVIVED), self.state >= self.STATES, {"propensity": propensity})

    def logging_policy(self) -> Policy:
        return lambda _: sample_choices(self.clinicians[self.state], self.rng)

    def survival(self, probabilities: np.ndarray) -> float:
        """The exact return of a policy that takes each treatment with these probabilities, [states, treatments]."""
        states = slice(self.STATES)
        moves = np.einsum("sa,san->sn", probabilities[states], self.moves[states])
        values = np.linalg.solve(np.eye(self.STATES) - moves[:, states], moves[:, self.SURVIVED])
        return float(self.first_states[states] @ values)


class SolvedSepsis:
    """The `best` or the `worst` policy, from the task's own tables. It treats a patient as the nearest state."""

    def __init__(self, goal: str) -> None:
        self.sign = 1 if goal == "best" else -1

    @functools.cached_property
    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        """Each state's features, and its treatment."""
        task = Sepsis(1, np.random.default_rng(0))
        moves = task.moves[: task.STATES]
        values = np.zeros(moves.shape[2])
        values[task.SURVIVED] = self.sign
        for _ in range(200):
            values[: task.STATES] = (moves @ values).max(axis=1)
        return task.features[: task.STATES].astype(np.float32), (moves @ values).argmax(axis=1)

    @functools.cached_property
    def half_squares(self) -> np.ndarray:
        return np.square(self.solution[0]).sum(axis=1) / 2

    def __call__(self, observation: Columns) -> Any:
        features, treatments = self.solution
        patients = np.array(list(observation.values()), np.float32).T
        return treatments[(patients @ features.T - self.half_squares).argmax(axis=-1)]
