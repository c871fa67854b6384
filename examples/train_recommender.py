"""Trains recommender.npz: a matrix factorisation of made-up ratings, in NumPy alone.

python examples/train_recommender.py [OUT]
"""

import sys
from pathlib import Path

import numpy as np

USERS, ITEMS, DIM = 2_000, 1_000, 16
RATINGS, HELD_OUT = 200_000, 10_000
EPOCHS, BATCH, LEARNING_RATE, DECAY = 20, 500, 0.03, 0.03


def make_ratings(random):
    """Each is how well a user's hidden tastes fit an item's hidden traits, plus its appeal and some noise."""
    tastes, traits = random.normal(0, 0.7, (USERS, 4)), random.normal(0, 0.7, (ITEMS, 4))
    appeal = random.normal(0, 0.3, ITEMS)
    users, items = random.integers(USERS, size=RATINGS), random.integers(ITEMS, size=RATINGS)
    return users, items, (tastes[users] * traits[items]).sum(1) + appeal[items] + random.normal(0, 0.2, RATINGS)


def predict(model, users, items):
    return (model["user_embedding"][users] * model["item_embedding"][items]).sum(1) + model["item_bias"][items]


def train(random, users, items, ratings):
    model = {
        "user_embedding": random.normal(0, 0.1, (USERS, DIM)),
        "item_embedding": random.normal(0, 0.1, (ITEMS, DIM)),
        "item_bias": np.zeros(ITEMS),
    }
    for _ in range(EPOCHS):
        for batch in random.permutation(len(ratings)).reshape(-1, BATCH):
            user, item = users[batch], items[batch]
            error = (ratings[batch] - predict(model, user, item))[:, None]
            user_rows, item_rows = model["user_embedding"][user], model["item_embedding"][item]
            np.add.at(model["user_embedding"], user, LEARNING_RATE * (error * item_rows - DECAY * user_rows))
            np.add.at(model["item_embedding"], item, LEARNING_RATE * (error * user_rows - DECAY * item_rows))
            np.add.at(model["item_bias"], item, LEARNING_RATE * error[:, 0])
    return {name: values.astype(np.float32) for name, values in model.items()}


def main(out):
    random = np.random.default_rng(0)
    users, items, ratings = make_ratings(random)
    model = train(random, users[HELD_OUT:], items[HELD_OUT:], ratings[HELD_OUT:])
    errors = ratings[:HELD_OUT] - predict(model, users[:HELD_OUT], items[:HELD_OUT])
    print(f"Held-out RMSE {np.sqrt(np.mean(errors**2)):.2f}; guessing the mean gives {ratings[:HELD_OUT].std():.2f}.")
    np.savez(out, **model)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("recommender.npz"))
