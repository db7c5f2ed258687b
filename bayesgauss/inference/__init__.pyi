from .data import ModelData as ModelData
from .data import model_data as model_data
from .diagnostics import SamplingWarning as SamplingWarning
from .models import conjugate_model as conjugate_model
from .models import hierarchical_model as hierarchical_model
from .models import student_t_model as student_t_model
from .tree import to_arviz as to_arviz
from .uncertainty import joint_log_proba as joint_log_proba
