import csv
import random


def patients(count, seed=0):
    """Rows of a hospital's table. High glucose and the ward tell who is ill."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        glucose, ward = round(chance.gauss(6, 1.5), 2), chance.choice(["Intensive care", "Surgery"])
        is_ill = glucose + 2 * (ward == "Intensive care") + chance.gauss(0, 0.5) > 7.5
        rows.append(
            {
                "patient_id": f"P{seed}{number:04}",
                "admitted": f"2024-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}",
                "glucose": glucose,
                "cost": "" if number % 7 == 0 else round(chance.uniform(500, 9000), 1),
                "ward": ward,
                "outcome": "ill" if is_ill else "well",
            }
        )
    return rows


def write_rows(path, rows, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_patients(path, count, seed=0):
    return write_rows(path, patients(count, seed))
