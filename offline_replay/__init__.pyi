"""The public names. Type checkers read this file, and so does __init__.py."""

from offline_replay.adapters.dopamine.buffer.fixed_replay_buffer import (
    FixedReplayBuffer as FixedReplayBuffer,
)
from offline_replay.adapters.dopamine.buffer.prioritized_buffer import (
    PrioritizedFixedReplayBuffer as PrioritizedFixedReplayBuffer,
)
from offline_replay.adapters.dopamine.buffer.wrapped_buffer import (
    WrappedFixedReplayBuffer as WrappedFixedReplayBuffer,
)
from offline_replay.adapters.dopamine.online.filling import fill_replay_buffer as fill_replay_buffer
from offline_replay.adapters.tf_data import tf_dataset as tf_dataset
from offline_replay.adapters.torch_dataset import TorchDataset as TorchDataset
from offline_replay.agents import losses as losses
from offline_replay.agents.augmentation import RandomShift as RandomShift
from offline_replay.agents.batch import Batch as Batch
from offline_replay.agents.bcq import BCQ as BCQ
from offline_replay.agents.hl_gauss import HLGauss as HLGauss
from offline_replay.agents.iql import IQL as IQL
from offline_replay.agents.networks import Impala as Impala
from offline_replay.agents.networks import OfflineNetwork as OfflineNetwork
from offline_replay.agents.objective import Network as Network
from offline_replay.agents.objective import Objective as Objective
from offline_replay.agents.objectives import BC as BC
from offline_replay.agents.objectives import C51 as C51
from offline_replay.agents.objectives import CQL as CQL
from offline_replay.agents.objectives import DQN as DQN
from offline_replay.agents.objectives import DR3 as DR3
from offline_replay.agents.objectives import IQN as IQN
from offline_replay.agents.objectives import QRDQN as QRDQN
from offline_replay.agents.objectives import REM as REM
from offline_replay.agents.resnet import ResNet as ResNet
from offline_replay.agents.scaled_ql import ScaledQL as ScaledQL
from offline_replay.convert.atari_head.importing import import_atari_head as import_atari_head
from offline_replay.convert.export import export as export
from offline_replay.convert.jax_buffer.importing import import_jax as import_jax
from offline_replay.convert.minari_reading import import_minari as import_minari
from offline_replay.convert.rlds import import_rlds as import_rlds
from offline_replay.convert.unplugged.importing import download as download
from offline_replay.convert.unplugged.importing import import_unplugged as import_unplugged
from offline_replay.doors.load_policy import load_policy as load_policy
from offline_replay.doors.record import record as record
from offline_replay.doors.train import train as train
from offline_replay.episodes.episode import Episode as Episode
from offline_replay.episodes.episode import Episodes as Episodes
from offline_replay.errors import DatasetError as DatasetError
from offline_replay.errors import DatasetWarning as DatasetWarning
from offline_replay.errors import OfflineReplayError as OfflineReplayError
from offline_replay.errors import UsageError as UsageError
from offline_replay.evaluation.evaluate import Evaluation as Evaluation
from offline_replay.evaluation.evaluate import evaluate as evaluate
from offline_replay.evaluation.policy import Policy as Policy
from offline_replay.experiments.results_frame import load_results as load_results
from offline_replay.formats.writing.writer import ReplayWriter as ReplayWriter
from offline_replay.play.policies import PolicyWithMemory as PolicyWithMemory
from offline_replay.play.policies import TimeStep as TimeStep
from offline_replay.play.single import make_environment as make_environment
from offline_replay.resimulation.following import resimulate as resimulate
from offline_replay.resimulation.resimulation import Resimulation as Resimulation
from offline_replay.runs.results import Iteration as Iteration
from offline_replay.runs.results import Results as Results
from offline_replay.runs.saved_estimates import ValueEstimate as ValueEstimate
from offline_replay.sampling.dataset import Dataset as Dataset
from offline_replay.sampling.dataset import open_dataset as open_dataset
from offline_replay.sampling.frame_stacks import stack_frames as stack_frames
from offline_replay.sampling.prioritized import PrioritizedTransitions as PrioritizedTransitions
from offline_replay.sampling.sequences import Sequences as Sequences
from offline_replay.sampling.source import BatchSource as BatchSource
from offline_replay.sampling.states import States as States
from offline_replay.sampling.transitions import Transitions as Transitions
from offline_replay.stock.runner import FixedReplayRunner as FixedReplayRunner
from offline_replay.training.estimating import estimate_value as estimate_value

__version__: str
