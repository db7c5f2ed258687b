"""Compare point estimates, the predictive and the stack on digits; sample a posterior on iris."""

import arviz as az
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesgauss as bg

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
table = bg.compare(
    X_train, y_train, test=(X_test, y_test), auto=True, extra={"logistic regression": logistic}
)
columns = ["error", "error_se", "log_loss", "brier", "calibration_error", "disagrees_with_ml"]
print(f"Digits: {len(y_train)} training rows, {len(y_test)} test rows")
print("The row (auto, stack) is AutoGaussianClassifier.\n")
print(table[columns].to_string(float_format="{:.3f}".format))

iris = load_iris(as_frame=True)
species = iris.target_names[iris.target]
bayes = bg.BayesianGaussianClassifier().fit(iris.data, species)
posterior = bayes.sample_posterior(iris.data, species, method="nuts", random_state=0)
print("\nIris: the posterior of the class means and probabilities, sampled by NUTS\n")
print(az.summary(posterior, var_names=["mean", "class_probability"]).to_string())
