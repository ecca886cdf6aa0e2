"""Each rule stated directly, for one receiver, in float64 NumPy, sharing no code with the product.

x is [n, d], w the weights, and `me` the row that is the receiver's own (None for a server).
A rule that draws at random takes the product's stream for seed 0 and round 0.
"""

import itertools
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.linalg import norm
from sklearn.cluster import MeanShift, estimate_bandwidth

from common.streams import stream


@dataclass
class Case:
    x: np.ndarray
    w: np.ndarray
    own: np.ndarray
    start: np.ndarray
    me: int | None
    f: int

    @property
    def n(self):
        return len(self.x)

    @property
    def z(self):
        return self.x - self.own

    @property
    def neighbours(self):
        return [j for j in range(self.n) if j != self.me]

    def loss(self, model):
        return float(
            np.abs(model - self.own - (self.own - self.start) / 2).sum()
            / np.abs(self.own - self.start).sum()
        )


def clip(z, radius):
    return z if norm(z) <= radius else z * radius / norm(z)


def squares(x):
    table = np.zeros((len(x), len(x)))
    for i, j in itertools.combinations(range(len(x)), 2):
        table[i, j] = table[j, i] = norm(x[i] - x[j]) ** 2
    return table


def mean(c):
    return c.w @ c.x


def scclip(c, tau=1.0):
    if tau == "adaptive":
        order = np.argsort(norm(c.z, axis=1))
        near, far = order[: c.n - c.f], order[c.n - c.f :]
        tau = np.sqrt(c.w[near] @ norm(c.z[near], axis=1) ** 2 / c.w[far].sum())
    return c.own + sum(w * clip(z, tau) for w, z in zip(c.w, c.z, strict=True))


def suspect_weight(c):
    return c.f * max(Fraction(c.w[j]) for j in c.neighbours)


def farthest_first(c):
    return np.argsort(-np.nan_to_num(norm(c.z, axis=1), nan=np.inf))


def cs_plus(c):
    """The weights are added as exact fractions, here and in `gts`."""
    clipped = Fraction(0)
    for j in farthest_first(c):
        if clipped >= 2 * suspect_weight(c):
            return scclip(c, norm(c.z[j]))
        clipped += Fraction(c.w[j])
    return c.own


def gts(c):
    to_cut, kept = suspect_weight(c), {}
    for j in farthest_first(c):
        cut = min(to_cut, Fraction(c.w[j]))
        to_cut -= cut
        if cut < c.w[j]:
            kept[j] = float(Fraction(c.w[j]) - cut)
    total = sum(kept.values()) if c.me is None else 1
    return c.own + sum(w * c.z[j] / total for j, w in kept.items())


def ios(c):
    left = list(range(c.n))
    for _ in range(c.f):
        centre = np.average(c.x[left], axis=0, weights=c.w[left])
        left.remove(max((j for j in left if j != c.me), key=lambda j: norm(c.x[j] - centre)))
    return np.average(c.x[left], axis=0, weights=c.w[left])


def median(c):
    return np.median(c.x, axis=0)


def trimmed_mean(c):
    return np.sort(c.x, axis=0)[c.f : c.n - c.f].mean(axis=0)


def bridge(c):
    kept = np.sort(c.x[c.neighbours], axis=0)[c.f : len(c.neighbours) - c.f]
    return (kept if c.me is None else np.vstack([kept, c.own])).mean(axis=0)


def around_median(x, count):
    order = np.argsort(np.abs(x - np.median(x, axis=0)), axis=0)[:count]
    return np.take_along_axis(x, order, axis=0).mean(axis=0)


def meamed(c):
    return around_median(c.x, c.n - c.f)


def krum_score(table, i, among, nearest):
    return sum(sorted(table[i, j] for j in among if j != i)[:nearest])


def krum_order(c):
    table = squares(c.x)
    return sorted(range(c.n), key=lambda i: krum_score(table, i, range(c.n), c.n - c.f - 2))


def krum(c):
    return c.x[krum_order(c)[0]]


def multi_krum(c):
    return c.x[krum_order(c)[: c.n - c.f]].mean(axis=0)


def bulyan(c):
    table, left, chosen = squares(c.x), list(range(c.n)), []
    while len(chosen) < c.n - 2 * c.f:
        nearest = max(1, len(left) - c.f - 2)
        scores = {i: (krum_score(table, i, left, nearest), np.sqrt(table[i]).sum()) for i in left}
        chosen.append(min(left, key=scores.get))
        left.remove(chosen[-1])
    return around_median(c.x[chosen], c.n - 4 * c.f)


def geometric_median(c):
    offsets = c.x - mean(c)
    basis = np.linalg.qr(offsets.T, mode="r").T  # the same points, in n dimensions
    point = np.zeros(basis.shape[1])
    for _ in range(2000):
        pulls = c.w / np.maximum(norm(basis - point, axis=1), 1e-6)
        point = pulls @ basis / pulls.sum()
    return pulls @ c.x / pulls.sum()


def centered_clipping(c, tau=1.0, iterations=1, previous=0):
    step = previous
    for _ in range(iterations):
        step = step + sum(w * clip(x - c.start - step, tau) for w, x in zip(c.w, c.x, strict=True))
    return c.start + step


def cge(c):
    return c.x[np.argsort(norm(c.x - c.start, axis=1))[: c.n - c.f]].mean(axis=0)


def top_component(deviations, weights):
    scaled = deviations * np.sqrt(weights / weights.sum())[:, None]
    values, vectors = np.linalg.eigh(scaled @ scaled.T)
    return values[-1], vectors[:, -1] @ scaled


def caf(c):
    trust, results = np.ones(c.n), []
    while trust.sum() > c.n - 2 * c.f:
        centre = np.average(c.x, axis=0, weights=trust)
        variance, direction = top_component(c.x - centre, trust)
        results.append((variance, centre))
        scores = ((c.x - centre) @ direction) ** 2
        trust = trust * (1 - scores / scores[trust > 0].max())
    return min(results, key=lambda result: result[0])[1]


def best_subset(c, spread):
    subsets = map(list, itertools.combinations(range(c.n), c.n - c.f))
    return c.x[min(subsets, key=spread)].mean(axis=0)


def mda(c):
    table = squares(c.x)
    return best_subset(c, lambda s: (table[s][:, s].max(), table[s][:, s].sum()))


def smea(c):
    return best_subset(c, lambda s: top_component(c.x[s] - c.x[s].mean(axis=0), np.ones(len(s)))[0])


def blend(c, accepted, alpha):
    if not accepted:
        return c.own
    alpha = 0 if c.me is None else alpha
    return alpha * c.own + (1 - alpha) * c.x[accepted].mean(axis=0)


def balance(c, gamma=0.3):
    return blend(c, [j for j in c.neighbours if norm(c.z[j]) <= gamma * norm(c.own)], 0.5)


def ubar(c, rho=0.4):
    degree = len(c.neighbours)
    count = degree - c.f if rho is None else max(1, int(Fraction(str(rho)) * degree))
    near = sorted(c.neighbours, key=lambda j: norm(c.z[j]))[:count]
    better = [j for j in near if c.loss(c.x[j]) <= c.loss(c.own)]
    return blend(c, better or [min(near, key=lambda j: c.loss(c.x[j]))], 0.5)


def zeno(c, rho=0.05):
    scores = [c.loss(c.start) - c.loss(x) - rho * norm(x - c.start) ** 2 for x in c.x]
    return c.x[np.argsort(scores)[c.f :]].mean(axis=0)


def fltrust(c):
    trusted, steps = c.own - c.start, c.x - c.start
    trust = np.array([max(0, step @ trusted / norm(step) / norm(trusted)) for step in steps])
    return c.start + trust @ [step * norm(trusted) / norm(step) for step in steps] / trust.sum()


def monna(c):
    return c.x[np.argsort(norm(c.z, axis=1))[: c.n - c.f]].mean(axis=0)


def dnc(c, coordinates=10_000, iterations=1):
    kept, rng, d = set(range(c.n)), stream(0, "dnc", 0), c.x.shape[1]
    for _ in range(iterations):
        sample = c.x[:, rng.choice(d, min(d, coordinates), replace=False)]
        centred = sample - sample.mean(axis=0)
        top = np.linalg.svd(centred, full_matrices=False).Vh[0]
        kept -= set(np.argsort((centred @ top) ** 2)[c.n - c.f :])
    return c.x[sorted(kept)].mean(axis=0)


def signguard(c):
    steps, d = c.x - c.start, c.x.shape[1]
    lengths = norm(steps, axis=1)
    middle = np.median(lengths)
    first = stream(0, "signguard", 0).integers(d - d // 10 + 1)
    signs = np.sign(steps[:, first : first + d // 10])
    shares = np.array([(signs == sign).mean(axis=1) for sign in (1, 0, -1)]).T
    features = shares / np.maximum(shares.max(axis=0), 1e-300)
    labels = np.zeros(c.n, int)
    if c.n > 3:
        bandwidth = estimate_bandwidth(features, quantile=0.5)
        shift = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False)
        labels = shift.fit_predict(features)
    largest = max(range(labels.max() + 1), key=list(labels).count)
    kept = (labels == largest) & (0.1 * middle < lengths) & (lengths < 3 * middle)
    return c.start + np.mean([clip(step, middle) for step in steps[kept]], axis=0)


def cosines(vectors):
    units = vectors / norm(vectors, axis=1, keepdims=True)
    return units @ units.T


def flame(c, noise=0.001, cluster="steps"):
    """With these settings, HDBSCAN gives the first majority that single linkage forms."""
    steps = c.x - c.start
    table, groups = cosines(steps if cluster == "steps" else c.x), [{j} for j in range(c.n)]
    for i, j in sorted(itertools.combinations(range(c.n), 2), key=lambda pair: -table[pair]):
        joined = groups[i] | groups[j]
        groups = [joined if k in joined else group for k, group in enumerate(groups)]
        if len(joined) > c.n / 2:
            break
    middle = np.median(norm(steps, axis=1))
    draws = stream(0, "flame", 0).standard_normal(c.x.shape[1], np.float32)
    mean_step = np.mean([clip(steps[j], middle) for j in joined], axis=0)
    return c.start + mean_step + noise * middle * draws


def foolsgold(c, past=0):
    steps = c.x - c.start
    table = cosines(past + steps) - np.eye(c.n)
    most = table.max(axis=1)
    for i, j in itertools.permutations(range(c.n), 2):
        if most[i] < most[j]:
            table[i, j] *= most[i] / most[j]
    a = 1 - table.max(axis=1)
    a = np.clip(a / a.max(), 1e-9, 0.99)
    return c.start + np.clip(np.log(a / (1 - a)) + 0.5, 0, 1) @ steps / c.n


def rlr(c, theta=0.4):
    steps = c.x - c.start
    votes = np.abs(np.sign(steps).sum(axis=0))
    return c.start + np.where(votes < float(Fraction(str(theta)) * c.n), -1, 1) * (c.w @ steps)


def nnm(c):
    return np.array([c.x[np.argsort(row)[: c.n - c.f]].mean(axis=0) for row in squares(c.x)])


def clip_steps(c, tau=1.0):
    return np.array([c.start + clip(x - c.start, tau) for x in c.x])


def arc(c):
    lengths = sorted(norm(c.x - c.start, axis=1), reverse=True)
    return clip_steps(c, lengths[int(2 * c.f * (c.n - c.f) / c.n)])
