"""Standard, normalized and Mondrian intervals for the logD of 4,200 molecules. Needs RDKit.

After Henrik Boström's tutorial on crepes. Data: AstraZeneca's, in ChEMBL, as packaged for
MoleculeNet by Wu et al. (2018).
"""

import argparse

import mlflow
import numpy as np
import pandas as pd
from rdkit import Chem
from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

import mlflow_conformal as mc

SOURCE = "https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/Lipophilicity.csv"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", default=SOURCE, help="a CSV file with smiles and exp")
parser.add_argument("--trees", type=int, default=500)
args = parser.parse_args()

table, morgan = pd.read_csv(args.data), GetMorganGenerator(radius=2, fpSize=1024)
X = np.array([morgan.GetFingerprintAsNumPy(Chem.MolFromSmiles(text)) for text in table["smiles"]])
X_rest, X_test, y_rest, y_test = train_test_split(X, table["exp"], test_size=1 / 4, random_state=0)
X_train, X_cal, y_train, y_cal = train_test_split(X_rest, y_rest, test_size=1 / 3, random_state=0)
forest = RandomForestRegressor(args.trees, n_jobs=-1, random_state=0).fit(X_train, y_train)

variants = {"standard": {}}
for beta in (0.5, 0.01):
    difficulties = {
        "neighbours": mc.KNNDifficulty(k=5, beta=beta, scale="minmax"),
        "variance": mc.VarianceDifficulty(beta=beta, scale="minmax"),
        "error model": mc.ModelDifficulty(beta=beta, scale=False),
    }
    variants |= {f"{name}, beta {beta}": {"difficulty": one} for name, one in difficulties.items()}
variants |= {
    f"{name}, 20 bins": {"mondrian": mc.Bins(one, 20)} for name, one in difficulties.items()
}
predictors = {
    name: mc.ConformalRegressor(forest, **options).calibrate(X_cal, y_cal, train=(X_train, y_train))
    for name, options in variants.items()
}

mlflow.set_experiment("lipophilicity")
print(mc.compare(predictors, X_test, y_test))
