// Runs an exported text encoder on one sequence of token ids, and prints its first output.
//
//     NAME=distilbert/distilbert-base-uncased-finetuned-sst-2-english
//     asp export $NAME --quantize int8 --out sst2.pt2
//     make MODEL=sst2.pt2 TOKENS="101 1037 2307 2143 102" run
#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: encode MODEL TOKEN...");
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);

  std::vector<int64_t> tokens;
  for (int at = 2; at < count; at++) tokens.push_back(std::stoll(arguments[at]));
  const at::Tensor ids = at::tensor(tokens, at::kLong).unsqueeze(0);
  // The example's tensors, in order and contiguous: here input_ids and attention_mask.
  // The model throws if their number, dtypes, shapes or strides differ from what it takes.
  const at::Tensor output = model.run({ids, at::ones_like(ids)})[0].to(at::kFloat).contiguous();

  for (int64_t at = 0; at < output.numel(); at++) std::cout << output.data_ptr<float>()[at] << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
