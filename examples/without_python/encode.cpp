// Runs an exported text encoder on one sequence of token ids, and prints its first output.
//
//     NAME=distilbert/distilbert-base-uncased-finetuned-sst-2-english
//     asp export $NAME --quantize int8 --out sst2.pt2
//     make MODEL=sst2.pt2 TOKENS="101 1037 2307 2143 102" run
#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: encode MODEL TOKEN...");
  torch::inductor::AOTIModelPackageLoader model(argv[1]);

  std::vector<int64_t> tokens;
  for (int i = 2; i < argc; i++) tokens.push_back(std::stoll(argv[i]));
  const at::Tensor ids = at::tensor(tokens, at::kLong).unsqueeze(0);
  // Pass contiguous tensors in the order that `asp export` printed: input_ids, attention_mask.
  // The model throws if their number, dtypes, shapes or strides are wrong.
  const at::Tensor output = model.run({ids, at::ones_like(ids)})[0].to(at::kFloat).contiguous();

  for (int64_t i = 0; i < output.numel(); i++) std::cout << output.data_ptr<float>()[i] << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
